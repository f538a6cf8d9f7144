package network

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// chainPlugin logs each DEL as type/network, and fails if its configuration holds the text in TYPE.COMMAND.fails.
const chainPlugin = `#!/bin/sh
cd %q
name=${0##*/} config=$(cat)
network=${config#*'"name":"'}
[ $CNI_COMMAND != DEL ] || { echo "$name/${network%%%%\"*}" >> calls; echo "$config" > $name.stdin; }
if [ -e $name.$CNI_COMMAND.fails ]; then
	read -r code text < $name.$CNI_COMMAND.fails
	case $config in *"$text"*) echo "{\"code\": $code, \"msg\": \"no\"}"; exit 1;; esac
fi
[ $CNI_COMMAND != ADD ] || echo '{"ips": [{"address": "10.0.0.2/24"}]}'
`

const (
	mainEntry = `{"type": "main", "ipam": {"type": "host-local"}}`
	meshEntry = `{"type": "mesh", "kubeconfig": "/old"}`
)

func chain(network string, entries ...string) string {
	return fmt.Sprintf(`{"cniVersion": "1.0.0", "name": %q, "plugins": [%s]}`, network, strings.Join(entries, ","))
}

func newChainNode(t *testing.T) fakeNode {
	node := newFakeNode(t, "")
	for _, name := range []string{"main", "mesh", "other", "host-local"} {
		node.write("bin/"+name, fmt.Sprintf(chainPlugin, node.dir))
	}
	node.write("conf/10.conflist", chain("pods", mainEntry, meshEntry))
	return node
}

func (n fakeNode) cacheEntries() []string {
	entries, _ := filepath.Glob(n.options.CacheDir + "/results/*")
	return entries
}

func TestDELFallsBack(t *testing.T) {
	same, moved := chain("pods", mainEntry, meshEntry), strings.Replace(meshEntry, "/old", "/new", 1)
	for name, c := range map[string]struct {
		// failing maps a plugin to an error code, and the text that provokes it. removed names binaries.
		failing                 map[string]string
		present, removed, calls string
		retried                 bool
	}{
		"unchanged":                  {present: same, failing: map[string]string{"mesh": "999"}, calls: "mesh/pods", retried: true},
		"binary gone, entry stays":   {present: same, removed: "mesh", retried: true},
		"entry gone":                 {present: chain("pods", mainEntry), failing: map[string]string{"mesh": "999"}, calls: "mesh/pods main/pods"},
		"entry gone, asks to wait":   {present: chain("pods", mainEntry), failing: map[string]string{"mesh": "11"}, calls: "mesh/pods", retried: true},
		"entry changed":              {present: chain("new", mainEntry, moved), failing: map[string]string{"mesh": "999 /old"}, calls: "mesh/pods mesh/pods main/pods"},
		"entry changed, still fails": {present: chain("pods", mainEntry, moved), failing: map[string]string{"mesh": "999"}, calls: "mesh/pods mesh/pods", retried: true},
		"version no longer spoken":   {present: same, failing: map[string]string{"mesh": `1 "cniVersion":"1.`}, calls: "mesh/pods mesh/pods mesh/pods main/pods"},
		"first plugin gone":          {present: chain("new", `{"type": "other"}`), removed: "main", calls: "mesh/pods host-local/pods"},
		"first plugin gone, IPAM fails": {
			present: chain("new", `{"type": "other"}`), removed: "main", failing: map[string]string{"host-local": "999"}, calls: "mesh/pods host-local/pods", retried: true,
		},
		"first plugin and IPAM gone": {present: chain("new", `{"type": "other"}`), removed: "main host-local", calls: "mesh/pods other/new other/pods"},
	} {
		t.Run(name, func(t *testing.T) {
			node := newChainNode(t)
			cni := NewCNI(node.options)
			attachment := node.add(cni, "a")
			node.remove("conf/10.conflist")
			node.write("conf/20-renamed.conflist", c.present)
			for binary := range strings.FieldsSeq(c.removed) {
				node.remove("bin/" + binary)
			}
			for plugin, fault := range c.failing {
				node.write(plugin+".DEL.fails", fault)
			}
			err := cni.Del(t.Context(), attachment)
			assert.Equal(t, c.retried, err != nil, err)
			assert.Equal(t, c.calls, strings.Join(node.calls(), " "))
			assert.Equal(t, c.retried, len(node.cacheEntries()) > 0, "the cache entry stays only for a retry")
			if strings.Contains(c.calls, "main") {
				assert.Contains(t, node.read("main.stdin"), `"prevResult":{"cniVersion":"1.0.0","ips":[{"address":"10.0.0.2/24"}]`)
			}
		})
	}
}

// runOutOfPatience makes it seem that the pod's DEL has been failing for long.
func runOutOfPatience(cni *CNI, podID string) {
	past := cni.histories.get(podID)
	past.waitingSince = past.waitingSince.Add(-defaultTimeout)
	cni.histories.set(podID, past)
}

func TestAPluginThatIsOutOfUseCannotAskToWaitForEver(t *testing.T) {
	node := newChainNode(t)
	cni := NewCNI(node.options)
	attachment := node.add(cni, "a")
	node.write("conf/10.conflist", chain("pods", mainEntry))
	node.write("mesh.DEL.fails", "11")
	require.Error(t, cni.Del(t.Context(), attachment))
	runOutOfPatience(cni, "a")
	require.NoError(t, cni.Del(t.Context(), attachment))
	assert.Contains(t, node.calls(), "main/pods")
	assert.Empty(t, cni.histories.byPod)
}

func TestDELAfterAFailedADD(t *testing.T) {
	node := newChainNode(t)
	cni := NewCNI(node.options)
	failAdd := func(id string) *Attachment {
		attachment := node.plan(cni, id)
		_, err := cni.Add(t.Context(), attachment)
		require.Error(t, err)
		return attachment
	}
	node.write("mesh.DEL.fails", "999")
	node.write("main.ADD.fails", "999")
	require.NoError(t, cni.Del(t.Context(), failAdd("a")), "the ADD never reached the plugin that fails")

	node.remove("main.ADD.fails")
	node.write("mesh.ADD.fails", "999")
	attachment := failAdd("b")
	require.Error(t, cni.Del(t.Context(), attachment))
	runOutOfPatience(cni, "b")
	node.remove("calls")
	require.NoError(t, cni.Del(t.Context(), attachment))
	assert.Equal(t, []string{"mesh/pods", "main/pods"}, node.calls())
}

func TestLostRecordsAndGCFallBackToo(t *testing.T) {
	node := newChainNode(t)
	cni := NewCNI(node.options)
	node.add(cni, "lost")
	node.add(cni, "stale")
	damaged := node.add(cni, "damaged")
	damaged.Config = []byte("{")
	node.write("conf/10.conflist", chain("new", mainEntry))
	node.remove("bin/mesh")

	require.NoError(t, cni.DelCached(t.Context(), "lost"))
	require.NoError(t, cni.Del(t.Context(), damaged))
	require.NoError(t, cni.GC(t.Context(), func() []string { return nil }))
	assert.Equal(t, []string{"main/pods", "main/pods", "main/pods"}, node.calls())
	assert.Empty(t, node.cacheEntries())
}

func TestGCFreesAnAddressThatNothingCouldFreeBefore(t *testing.T) {
	node := newChainNode(t)
	cni := NewCNI(node.options)
	attachment := node.add(cni, "a")
	for _, dir := range []string{"/bin", "/conf"} {
		require.NoError(t, os.Rename(node.dir+dir, node.dir+dir+".away"))
	}
	require.NoError(t, cni.Del(t.Context(), attachment))
	for _, dir := range []string{"/bin", "/conf"} {
		require.NoError(t, os.Rename(node.dir+dir+".away", node.dir+dir))
	}
	require.NoError(t, cni.GC(t.Context(), func() []string { return nil }))
	assert.Equal(t, []string{"mesh/pods", "main/pods"}, node.calls())
	assert.Empty(t, node.cacheEntries())
}

func TestAPluginsOutputSurvivesAMissedDeadline(t *testing.T) {
	pipe, err := newOutputPipe(maxPluginStdout)
	require.NoError(t, err)
	// As after a stall, the deadline has passed before anything was read.
	require.NoError(t, pipe.reader.SetReadDeadline(time.Now()))
	<-pipe.copied
	_, err = pipe.writer.WriteString("result")
	require.NoError(t, err)
	assert.Equal(t, "result", string(pipe.finish(time.Now())))
}
