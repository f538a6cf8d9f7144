package network

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const patience, poll = 30 * time.Second, 10 * time.Millisecond

// fakePlugin records each call, then runs the hook for its command, if there is one.
const fakePlugin = `#!/bin/sh
cd %q
call=$CNI_COMMAND${CNI_CONTAINERID:+.$CNI_CONTAINERID}
cat > "$call.stdin"
printf %%s "$CNI_ARGS" > "$call.args"
printf %%s "$CNI_NETNS" > "$call.netns"
echo "$call" >> calls
for hook in "$call.hook" "$CNI_COMMAND.hook"; do [ ! -e "$hook" ] || . "./$hook"; done
case $CNI_COMMAND in
ADD) echo '{"interfaces":[{"name":"cni0"},{"name":"eth0","sandbox":"x"}],"ips":[
	{"version":"4","interface":0,"address":"10.0.0.1/24"},
	{"version":"6","interface":1,"address":"fd00::2/64"},
	{"version":"4","interface":1,"address":"10.0.0.2/24"}]}';;
VERSION) echo '{"cniVersion":"1.1.0","supportedVersions":["1.0.0","1.1.0"]}';;
esac
`

// hang is a hook that never ends, with a child that must die with it.
const hang = `sleep 600 & echo $! > "$call.child"; wait`

type fakeNode struct {
	*testing.T
	dir     string
	options Options
}

func newFakeNode(t *testing.T, cniVersion string) fakeNode {
	dir := t.TempDir()
	node := fakeNode{t, dir, Options{BinDirs: []string{dir + "/absent", dir + "/bin"}, ConfDir: dir + "/conf", CacheDir: dir + "/cache", Owner: "/var/lib/ours"}}
	node.write("bin/fake", fmt.Sprintf(fakePlugin, dir))
	if cniVersion != "" {
		node.write("conf/10-fake.conflist", fakeList(cniVersion))
	}
	return node
}

func fakeList(cniVersion string) string {
	return `{"cniVersion": "` + cniVersion + `", "name": "pods", "plugins": [{"type": "fake", "capabilities": {"portMappings": true,
		"bandwidth": true, "ipRanges": true, "dns": true, "io.kubernetes.cri.pod-annotations": true, "cgroupPath": true}}]}`
}

func (n fakeNode) write(name, text string) {
	path := filepath.Join(n.dir, name)
	require.NoError(n, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(n, os.WriteFile(path+".new", []byte(text), 0o700))
	require.NoError(n, os.Rename(path+".new", path))
}

func (n fakeNode) remove(name string) { require.NoError(n, os.Remove(filepath.Join(n.dir, name))) }

func (n fakeNode) read(name string) string {
	text, _ := os.ReadFile(filepath.Join(n.dir, name))
	return string(text)
}

func (n fakeNode) calls() []string { return strings.Fields(n.read("calls")) }

func (n fakeNode) waitHung(call string) {
	require.Eventually(n, func() bool { return strings.HasSuffix(n.read(call+".child"), "\n") }, patience, poll)
}

func (n fakeNode) waitKilled(call string) {
	stat := "/proc/" + strings.TrimSpace(n.read(call+".child")) + "/stat"
	require.Eventually(n, func() bool {
		text, err := os.ReadFile(stat)
		return err != nil || strings.Contains(string(text), ") Z ")
	}, patience, poll)
}

func (n fakeNode) run() *CNI {
	cni := NewCNI(n.options)
	ctx, cancel := context.WithCancel(n.Context())
	var running sync.WaitGroup
	running.Go(func() { cni.Run(ctx) })
	n.Cleanup(func() { cancel(); running.Wait() })
	return cni
}

func (n fakeNode) waitReady(cni *CNI, fault string) {
	n.Helper()
	require.Eventually(n, func() bool {
		err := cni.Ready()
		return (err == nil && fault == "") || (err != nil && fault != "" && strings.Contains(err.Error(), fault))
	}, patience, poll, "want %q", fault)
}

func (n fakeNode) plan(cni *CNI, id string) *Attachment {
	attachment, err := cni.Plan(id, n.dir+"/gone", &runtimeapi.PodSandboxConfig{Metadata: &runtimeapi.PodSandboxMetadata{Name: "name-" + id}}, nil, "")
	require.NoError(n, err)
	return attachment
}

func (n fakeNode) add(cni *CNI, id string) *Attachment {
	attachment := n.plan(cni, id)
	_, err := cni.Add(n.Context(), attachment)
	require.NoError(n, err)
	return attachment
}
