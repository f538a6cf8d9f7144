package network

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/cniconf"
	"github.com/criserver/criserver/internal/errclass"
)

func TestConfigurationForms(t *testing.T) {
	const single = `{"cniVersion": "0.3.1", "name": "pods", "type": "fake"}`
	for file, text := range map[string]string{
		"0.3.1.conflist": fakeList("0.3.1"),
		"0.4.0.conflist": fakeList("0.4.0"),
		"1.0.0.conflist": fakeList("1.0.0"),
		"1.1.0.conflist": fakeList("1.1.0"),
		"single.conf":    single,
		"single.json":    single,
		"list.conf":      fakeList("1.0.0"),
		"newer.conflist": strings.Replace(fakeList("9.0.0"), "{", `{"cniVersions": ["1.0.0", "9.0.0"],`, 1),
		"saved.conflist": "\uFEFF" + strings.ReplaceAll(fakeList("1.0.0"), "\n", " \r\n") + "\r\n",
		"saved.conf":     "\uFEFF" + single + "\r\n",
	} {
		t.Run(file, func(t *testing.T) {
			node := newFakeNode(t, "")
			node.write("conf/"+file, text)
			node.write("conf/zz-later.conflist", "not read")
			node.write("conf/.hidden.conflist", "not read")
			node.write("conf/00-kubeconfig", "not read")
			cni := NewCNI(node.options)
			attachment := node.plan(cni, "a")
			ips, err := cni.Add(t.Context(), attachment)
			require.NoError(t, err)
			assert.Equal(t, []string{"fd00::2", "10.0.0.2"}, ips)
			require.NoError(t, cni.Del(t.Context(), attachment))
			assert.Equal(t, []string{"ADD.a", "DEL.a"}, node.calls(), "a pod costs no other exec")
		})
	}
}

func TestBrokenConfigurationIsNamed(t *testing.T) {
	for fault, text := range map[string]string{
		"line 2":             "{\n,}",
		"unexpected end":     "",
		"not a JSON object":  "null",
		"no name":            `{"type": "fake"}`,
		"invalid characters": `{"name": "../up", "type": "fake"}`,
		`neither "plugins"`:  `{"name": "pods"}`,
		`"2.0.0" is not one`: fakeList("2.0.0"),
		"not a file name":    `{"name": "pods", "type": "../fake"}`,
		`"host-local" was`:   `{"name": "pods", "type": "fake", "ipam": {"type": "host-local"}}`,
		"1 MiB":              strings.Repeat(" ", cniconf.MaxBytes+1),
	} {
		node := newFakeNode(t, "1.0.0")
		node.write("conf/05-first.conflist", text)
		cni := NewCNI(node.options)
		require.ErrorContains(t, cni.Ready(), fault)
		require.ErrorContains(t, cni.Ready(), node.options.ConfDir+"/05-first.conflist")
		_, err := cni.Plan("a", "", nil, nil, "")
		require.ErrorIs(t, err, errclass.WrongState)
	}
	node := newFakeNode(t, "1.0.0")
	require.NoError(t, syscall.Mkfifo(node.options.ConfDir+"/00.conf", 0o600))
	require.ErrorContains(t, NewCNI(node.options).Ready(), "not a regular file")
}

func TestDropInPluginsAreFrozenWithTheList(t *testing.T) {
	node := newFakeNode(t, "1.0.0")
	node.write("conf/pods/extra.conf", "\uFEFF"+`{"type": "fake"}`)
	cni := NewCNI(node.options)
	attachment := node.add(cni, "a")
	require.NoError(t, os.RemoveAll(node.options.ConfDir))
	require.NoError(t, cni.Del(t.Context(), attachment))
	assert.Equal(t, []string{"ADD.a", "ADD.a", "DEL.a", "DEL.a"}, node.calls())
}

func TestReadinessFollowsFilesAndStatus(t *testing.T) {
	t.Parallel()
	node := newFakeNode(t, "")
	cni := node.run()
	require.ErrorContains(t, cni.Ready(), node.options.ConfDir)

	node.write("conf/10.conflist", strings.Replace(fakeList("1.0.0"), "fake", "late", 1))
	node.waitReady(cni, `"late" was not found in `+node.dir+"/absent, "+node.dir+"/bin")
	node.write("bin/late", node.read("bin/fake"))
	node.waitReady(cni, "")
	assert.Empty(t, node.calls(), "STATUS is new in 1.1")

	node.write("STATUS.hook", `echo '{"code": 50, "msg": "no addresses left"}'; exit 1`)
	node.write("conf/10.conflist", fakeList("1.1.0"))
	node.waitReady(cni, "no addresses left")
	node.remove("STATUS.hook")
	node.waitReady(cni, "")

	node.remove("conf/10.conflist")
	node.waitReady(cni, "no CNI configuration")
}

func TestAHungStatusDoesNotDelayANewConfiguration(t *testing.T) {
	t.Parallel()
	node := newFakeNode(t, "1.1.0")
	node.write("STATUS.hook", "rm STATUS.hook; "+hang)
	cni := node.run()
	node.waitHung("STATUS")
	node.write("conf/10-fake.conflist", strings.Replace(fakeList("1.1.0"), "pods", "new", 1))
	node.waitReady(cni, "")
}

func TestCheck(t *testing.T) {
	node := newFakeNode(t, "1.1.0")
	node.options.BinDirs = append(node.options.BinDirs, node.dir+"/later")
	node.write("later/fake", "#!/bin/sh\nexit 1")
	report, err := NewCNI(node.options).Check(t.Context())
	require.NoError(t, err)
	assert.Equal(t, Report{node.dir + "/conf/10-fake.conflist", "pods", "1.1.0", []Plugin{{"fake", node.dir + "/bin/fake"}}}, report)
	assert.Equal(t, []string{"VERSION", "STATUS"}, node.calls())

	node.write("conf/10-fake.conflist", `{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "fake"}, {"type": "portmap"}]}`)
	report, err = NewCNI(node.options).Check(t.Context())
	require.ErrorContains(t, err, "but not 0.4.0")
	require.ErrorContains(t, err, `"portmap" was not found`)
	assert.Len(t, report.Plugins, 2)
}
