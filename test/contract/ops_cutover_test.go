package contract

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/dockershim"
	"github.com/criserver/criserver/test/testbed"
)

// oldPod is a pod of the CRI server that the node is leaving.
type oldPod struct {
	name, ip string
	running  func() bool
	// remove goes through that server, which frees its address.
	remove func()
}

// TestCutoverAndTheWayBack moves a node by hand, after first forgetting to remove a static pod.
func TestCutoverAndTheWayBack(t *testing.T) {
	n := testbed.Use(t)
	n.Pull(testbed.PauseImage)
	startOld := pluginPods
	if testbed.IsDocker() {
		startOld = dockershimPods
	}
	runOld := startOld(t, n)
	n.Server.Stop()
	old := runOld()
	require.FileExists(t, addressLease(old.ip))

	n.Server.Launch()
	awaitUnready(t, n.Client, old.name, "--allow-other-cri-pods")
	check := runNodeCheck(t, n)
	assert.False(t, check.podsCanRun)
	assert.Contains(t, check.findings["other-cri/error"], old.name)
	assert.Contains(t, check.findings["migration/note"], "create-missing-host-paths")

	n.Server.Reconfigure("--allow-other-cri-pods")
	beside := n.RunPod()
	assert.NotEqual(t, old.ip, beside.IP())
	removeAllPods(n, n.Socket)
	require.True(t, old.running(), "the other server's pod is never ours to touch")
	require.FileExists(t, addressLease(old.ip))

	n.Server.Launch()
	awaitUnready(t, n.Client, old.name)
	old.remove()
	assert.NoFileExists(t, addressLease(old.ip))
	n.WaitReady()
	assert.True(t, runNodeCheck(t, n).podsCanRun)

	pod := n.RunPod()
	container, ip := pod.Start(), pod.IP()
	require.FileExists(t, addressLease(ip))

	removeAllPods(n, n.Socket)
	n.Server.Stop()
	assert.NoFileExists(t, addressLease(ip))
	if testbed.IsDocker() {
		assert.NotContains(t, n.Docker("ps", "--all", "--quiet", "--no-trunc"), container.ID)
	} else {
		assert.NotContains(t, n.Ctr("containers", "list", "--quiet"), container.ID)
	}
	back := runOld()
	assert.True(t, back.running())
	back.remove()
}

func addressLease(ip string) string { return filepath.Join("/var/lib/cni/networks/testbed", ip) }

func removeAllPods(n *testbed.Node, socket string) {
	n.Crictl("--runtime-endpoint", "unix://"+socket, "rmp", "--all", "--force")
}

// The guard must not depend on which daemon runs the other server's pods.
func TestGuardSeesPodsOnTheOtherDaemon(t *testing.T) {
	testbed.OnlyOn(t, testbed.Docker, "only that node has both daemons, and the test starts a server for each")
	n := testbed.Use(t)
	n.Pull(testbed.PauseImage)

	t.Run("the plugin's, under the Docker backend", func(t *testing.T) {
		n := testbed.Use(t)
		old := pluginPods(t, n)()
		n.Server.Launch()
		awaitUnready(t, n.Client, old.name)
		assert.Contains(t, runNodeCheck(t, n).findings["other-cri/error"], old.name)
		old.remove()
		n.WaitReady()
	})

	t.Run("cri-dockerd's, under the containerd backend", func(t *testing.T) {
		n := testbed.Use(t)
		n.Server.Stop()
		old := dockershimPods(t, n)()
		const onContainerd = "--backend=containerd"
		server := n.LaunchServer(onContainerd, "--run-directory="+t.TempDir()) // Other tests expect only Docker's files in the usual one.
		awaitUnready(t, server.Client, old.name)
		assert.Contains(t, runNodeCheck(t, n, onContainerd).findings["other-cri/error"], old.name)

		n.Dockerd.Stop()
		assert.Regexp(t, `pause \(process \d+\)`, runNodeCheck(t, n, onContainerd).findings["other-cri/error"], "the pod outlives dockerd")
		n.Dockerd.Start()
		old.remove()
		server.WaitReady()
		assert.True(t, runNodeCheck(t, n, onContainerd).podsCanRun)
	})
}

// pluginPods runs pods through containerd's own CRI plugin.
func pluginPods(t *testing.T, n *testbed.Node) func() oldPod {
	t.Helper()
	n.Containerd.Reconfigure(testbed.DaemonConfig{CRIPlugin: true})
	plugin := n.Connect(testbed.ContainerdSocket)
	plugin.WaitReady()
	// The plugin takes the path's form from its own cgroup driver, which is cgroupfs.
	return oldPods(t, n, plugin, func(config *runtimeapi.PodSandboxConfig) { config.Linux.CgroupParent = "" })
}

func dockershimPods(t *testing.T, n *testbed.Node) func() oldPod {
	t.Helper()
	return oldPods(t, n, dockershim.Start(t, n).Client)
}

func oldPods(t *testing.T, n *testbed.Node, server *testbed.Client, options ...testbed.PodOption) func() oldPod {
	remove := func() { removeAllPods(n, server.Socket) }
	return func() oldPod {
		config := server.PodConfig(options...)
		t.Cleanup(remove)
		run, err := server.Runtime.RunPodSandbox(t.Context(), &runtimeapi.RunPodSandboxRequest{Config: config})
		require.NoError(t, err)
		status := func() *runtimeapi.PodSandboxStatus {
			response, err := server.Runtime.PodSandboxStatus(t.Context(), &runtimeapi.PodSandboxStatusRequest{PodSandboxId: run.GetPodSandboxId()})
			require.NoError(t, err)
			return response.GetStatus()
		}
		return oldPod{
			name:    config.GetMetadata().GetName(),
			ip:      status().GetNetwork().GetIp(),
			running: func() bool { return status().GetState() == runtimeapi.PodSandboxState_SANDBOX_READY },
			remove:  remove,
		}
	}
}
