package contract

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

// nodeCheck is the result of `criserver check`: the messages and fixes, by "check/level".
type nodeCheck struct {
	podsCanRun bool
	findings   map[string]string
}

func runNodeCheck(t *testing.T, n *testbed.Node, flags ...string) nodeCheck {
	t.Helper()
	result := n.Run("criserver", append([]string{"check", "--output=json", "--backend=" + testbed.Backend()}, flags...)...)
	var report struct {
		PodsCanRun bool
		Findings   []struct{ Check, Level, Message, Fix string }
	}
	require.NoError(t, json.Unmarshal([]byte(result.Stdout), &report), "%+v", result)
	assert.Equal(t, report.PodsCanRun, result.ExitCode == 0, "%+v", result)
	check := nodeCheck{report.PodsCanRun, map[string]string{}}
	for _, finding := range report.Findings {
		check.findings[finding.Check+"/"+finding.Level] += finding.Message + " " + finding.Fix + "\n"
		if finding.Level == "error" || finding.Level == "warning" {
			assert.NotEmpty(t, finding.Fix, "%+v", finding)
		}
	}
	return check
}

func TestCheckPassesBesideTheServer(t *testing.T) {
	n := testbed.Use(t)
	n.Pull(testbed.PauseImage)
	n.RunPod().Start()

	check := runNodeCheck(t, n, "--pod-infra-container-image="+testbed.PauseImage)
	require.True(t, check.podsCanRun, check.findings)
	assert.Regexp(t, testbed.Backend()+` v?\d+\.\d+`, check.findings["daemon/ok"])
	assert.Contains(t, check.findings["cni/ok"], "plugin host-local is "+testbed.CNIBinDir+"/host-local")
	for _, key := range []string{"live-restore/ok", "controllers/ok", "cgroup-driver/ok", "propagation/ok", "pause-image/ok", "other-cri/ok"} {
		assert.Contains(t, check.findings, key)
	}
	if testbed.IsDocker() {
		assert.Contains(t, strings.ToLower(check.findings["features/note"]), "user namespace")
	}
	assert.Contains(t, n.MustRun("criserver", "check", "--backend="+testbed.Backend()), "Pods can run on this node.")
}

func TestCheckChangesNothing(t *testing.T) {
	n := testbed.Use(t)
	dir := t.TempDir()
	daemonHolds := func() []string {
		if testbed.IsDocker() {
			return strings.Fields(n.Docker("ps", "--all", "--quiet") + " " + n.Docker("images", "--quiet"))
		}
		return strings.Fields(n.Ctr("namespaces", "list", "--quiet"))
	}
	before := daemonHolds()

	check := runNodeCheck(t, n, "--root-directory="+dir+"/root", "--run-directory="+dir+"/run", "--cni-cache-dir="+dir+"/cache",
		"--container-runtime-endpoint=unix://"+dir+"/sockets/cri.sock", "--containerd-namespace=never-used",
		"--pod-infra-container-image="+n.Registry.Push("check/pause:1", testbed.ImageSpec{}).Ref)
	assert.Contains(t, check.findings["pause-image/warning"]+check.findings["pause-image/note"], "check/pause:1 is absent")

	created, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Empty(t, created)
	assert.ElementsMatch(t, before, daemonHolds())
}

func TestCheckFailsWherePodsWouldNotRun(t *testing.T) {
	n := testbed.Use(t)
	empty, broken := t.TempDir(), t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(broken, "10-broken.conflist"), []byte(`{"name": `), 0o600))
	absent := filepath.Join(empty, "absent.sock")

	for flag, want := range map[string]struct{ key, text string }{
		"--" + testbed.Backend() + "-endpoint=" + absent: {"daemon/error", "systemctl start " + testbed.Backend()},
		"--cni-conf-dir=" + empty:                        {"cni/error", empty},
		"--cni-conf-dir=" + broken:                       {"cni/error", "10-broken.conflist"},
		"--cni-bin-dir=" + empty:                         {"cni/error", "add its directory to cni-bin-dir"},
	} {
		check := runNodeCheck(t, n, flag)
		assert.False(t, check.podsCanRun, flag)
		assert.Contains(t, check.findings[want.key], want.text, flag)
	}
}
