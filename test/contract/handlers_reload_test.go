package contract

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/test/testbed"
)

// forgetRuntime makes a pod's record look like that of a release which did not keep the runtime. The server is stopped.
func forgetRuntime(t *testing.T, server *testbed.Server, id string) {
	t.Helper()
	store, err := state.Open(server.Root)
	require.NoError(t, err)
	defer store.Close()
	records, _, err := store.Pods.Load()
	require.NoError(t, err)
	for _, record := range records {
		if record.GetId() == id {
			record.Runtime = nil
			require.NoError(t, store.Pods.Save(record))
			return
		}
	}
	require.FailNow(t, "the pod has no record")
}

func TestPodsKeepTheirRuntimeWhenHandlersChange(t *testing.T) {
	n := testbed.Use(t)
	crun, err := exec.LookPath("crun")
	require.NoError(t, err)
	dir := t.TempDir()
	n.Server.Reconfigure("--config-dir="+dir, "--runtime-handlers=")
	file := filepath.Join(dir, "handlers.yaml")
	underRunc := n.RunPod()

	// Docker has crun from daemon.json, and only warns of the binary.
	require.True(t, imageReload(t, n.Server, file, fmt.Sprintf("default-runtime-handler: crun\nruntime-handlers: {crun: %q}\n", crun)))
	assert.Contains(t, advertisedHandlers(t, n.Client), "crun")
	underCrun, ofEarlierRelease := n.RunPod(), n.RunPod()
	running := ofEarlierRelease.Start()
	assert.Equal(t, "crun", runtimeOf(running.ID))
	assert.Empty(t, underCrun.Status().GetRuntimeHandler(), "the status echoes the request")
	assert.Equal(t, "runc", runtimeOf(underRunc.Start().ID))

	// Only the daemon can tell what is wrong with this default.
	require.False(t, imageReload(t, n.Server, file, "default-runtime-handler: broken\nruntime-handlers: {broken: {snapshotter: absent}}\n"))
	assert.NotContains(t, advertisedHandlers(t, n.Client), "broken")
	assert.Equal(t, "crun", runtimeOf(n.RunPod().Start().ID))

	require.True(t, imageReload(t, n.Server, file, ""))
	if !testbed.IsDocker() {
		_, err = n.TryRunPod(n.PodConfig(), "crun")
		assertRefusal(t, err, codes.InvalidArgument, "crun", "runc")
	}
	n.Server.Stop()
	forgetRuntime(t, n.Server, ofEarlierRelease.ID)
	n.Server.Start()
	assert.Equal(t, "crun", runtimeOf(underCrun.Start().ID))
	assert.Equal(t, "crun", runtimeOf(ofEarlierRelease.Start().ID))
	assert.Equal(t, "runs\n", running.Sh("echo runs"))
	ofEarlierRelease.Remove()
	assert.Empty(t, containersInDaemon(n, ofEarlierRelease.Config))
}
