package contract

import (
	"fmt"
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// usualNRISocket is where containerd listens, and where plugins look.
const usualNRISocket = "/var/run/nri/nri.sock"

func awaitNRIReady(t *testing.T, n *testbed.Node, want bool) {
	t.Helper()
	testbed.Eventually(t, fmt.Sprint("NRIReady to be ", want), func() error {
		conditions := runtimeStatus(t, n.Client).GetStatus().GetConditions()
		for _, condition := range conditions {
			if condition.GetType() == "NRIReady" && condition.GetStatus() == want {
				return nil
			}
		}
		return fmt.Errorf("the conditions are %v", conditions)
	})
}

func TestThePluginLeftOnIsNamedAndKeepsItsNRISocket(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker has no NRI")
	n := testbed.Use(t)
	const flag = "--nri-socket=" + usualNRISocket
	n.Server.Reconfigure(flag, "--allow-other-cri-pods")
	running := n.RunPod(privilegedPod).Start(watched(t.TempDir(), true))
	assertRecordsLack(t, n.Server.Root, watchedSecret)
	check := runNodeCheck(t, n, flag)
	assert.Contains(t, check.findings["nri-socket/ok"], "criserver listens")
	assert.Contains(t, check.findings, "cri-plugin/ok")

	n.Containerd.Reconfigure(testbed.DaemonConfig{CRIPlugin: true})
	n.Connect(testbed.ContainerdSocket).WaitReady()
	free := func() {}
	if !testbed.IsLatest() {
		// Before 2.0 containerd's NRI is absent or off, so the test does what that does.
		var other net.Listener
		testbed.Eventually(t, "another server to have the socket", func() (err error) {
			_ = os.Remove(usualNRISocket)
			other, err = net.Listen("unix", usualNRISocket)
			return err
		})
		free = func() { assert.NoError(t, other.Close()) }
	}
	awaitNRIReady(t, n, false)
	theirs, err := os.Lstat(usualNRISocket)
	require.NoError(t, err)

	check = runNodeCheck(t, n, flag)
	assert.True(t, check.podsCanRun)
	assert.Contains(t, check.findings["nri-socket/warning"], "listens on "+usualNRISocket)
	for _, said := range []string{"has no containers", "no pod network figures", "replaces the NRI socket", "disabled_plugins"} {
		assert.Contains(t, check.findings["cri-plugin/warning"], said)
		assert.Contains(t, n.Server.Log(), said)
	}
	assert.Contains(t, n.Server.Log(), "Our NRI socket has been removed or replaced")

	n.Server.Restart()
	awaitNRIReady(t, n, false)
	assert.Contains(t, n.Server.Log(), "another server listens on nri-socket "+usualNRISocket)
	meanwhile := n.RunPod()
	assert.Equal(t, "up\n", meanwhile.RunToExit(testbed.Command("echo", "up")).Stdout, "a node that is upgraded in this state goes on working")
	meanwhile.Remove()
	assert.Equal(t, runtimeapi.ContainerState_CONTAINER_RUNNING, running.Status().GetState())
	still, err := os.Lstat(usualNRISocket)
	require.NoError(t, err)
	assert.True(t, os.SameFile(theirs, still), "the live socket is left alone")

	t.Run("the plugin's verbose status is what the tests expect of ours", func(t *testing.T) {
		plugin := testbed.Use(t).Connect(testbed.ContainerdSocket)
		reference := plugin.RunPod(privilegedPod).Start(watched(t.TempDir(), true))
		assertWatched(t, plugin, reference, watchedMemory)
		assert.JSONEq(t, string(assertWatchedPod(t, plugin, reference).CNIResult.Routes), string(assertWatchedPod(t, n.Client, running).CNIResult.Routes))
	})

	// The fix that check gives frees the socket, though containerd's NRI stays loaded.
	n.Containerd.Reconfigure(testbed.DaemonConfig{OnlyCRIServiceOff: true})
	free()
	awaitNRIReady(t, n, true)
	_, synced := nriConnect(t, usualNRISocket)
	require.Len(t, synced, 1)
	assert.Contains(t, synced[0].GetEnv(), "PASSWORD=a="+watchedSecret)
	n.RunPod()
}

func TestThePluginUnderDockerIsNamed(t *testing.T) {
	testbed.OnlyOn(t, testbed.Docker, "the containerd backend has a test of its own")
	n := testbed.Use(t)
	assert.NotContains(t, runNodeCheck(t, n).findings, "cri-plugin/warning")
	n.Containerd.Reconfigure(testbed.DaemonConfig{CRIPlugin: true})
	n.Connect(testbed.ContainerdSocket).WaitReady()
	warning := runNodeCheck(t, n).findings["cri-plugin/warning"]
	assert.Contains(t, warning, "has no containers")
	assert.NotContains(t, warning, "network figures")
}
