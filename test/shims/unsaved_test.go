package shims

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/shims/recorder"
	"github.com/criserver/criserver/test/testbed"
)

// A full disk at a container's start leaves it without launch.json.
func TestStreamsOfAnUnsavedTaskOutlastARestart(t *testing.T) {
	n := use(t, "--runtime-handlers="+handler+"="+recorder.Type)
	dir := t.TempDir()
	const script = "echo after the restart; sleep 86400"
	sandboxed := runPod(t, n.Client, n.PodConfig()).Start(onceBegun(dir, script))
	withTerminal := n.RunPod().Start(onceBegun("/", script), func(config *runtimeapi.ContainerConfig) { config.Tty = true })
	n.Server.Kill()
	for _, c := range []*testbed.Container{sandboxed, withTerminal} {
		require.NoError(t, os.Remove(filepath.Join(n.Server.Root, "containers", c.ID, "launch.json")))
	}
	n.Server.Start()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "begin"), nil, 0o600))
	sandboxed.WaitOutput("after the restart")
	withTerminal.Sh("touch /begin")
	withTerminal.WaitOutput("after the restart")
}
