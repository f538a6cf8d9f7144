package contract

import (
	"context"
	"crypto/rand"
	"os"
	"path/filepath"
	"testing"

	"github.com/containernetworking/cni/libcni"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// oldPod is a pod of the CRI server that the node is leaving.
type oldPod struct {
	name, ip string
	running  func() bool
	// remove goes through that server, as docs/migration.md says to.
	remove func()
}

// TestCutoverAndTheWayBack follows docs/migration.md, after first forgetting to remove a static pod.
func TestCutoverAndTheWayBack(t *testing.T) {
	n := testbed.Use(t)
	n.Pull(testbed.PauseImage)
	runOld := dockershimPods(t, n)
	if !testbed.IsDocker() {
		runOld = pluginPods(t, n)
	}
	n.Server.Stop()
	old := runOld()
	require.FileExists(t, addressLease(old.ip))

	n.Server.Launch()
	awaitUnready(t, n.Client, runtimeapi.RuntimeReady, old.name, "--allow-other-cri-pods")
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
	awaitUnready(t, n.Client, runtimeapi.RuntimeReady, old.name)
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

// pluginPods runs pods through containerd's own CRI plugin.
func pluginPods(t *testing.T, n *testbed.Node) func() oldPod {
	t.Helper()
	n.Containerd.Reconfigure(testbed.DaemonConfig{CRIPlugin: true})
	plugin := n.Connect(testbed.ContainerdSocket)
	plugin.WaitReady()
	remove := func() { removeAllPods(n, plugin.Socket) }
	t.Cleanup(remove)
	return func() oldPod {
		config := plugin.PodConfig()
		// The plugin takes the path's form from its own cgroup driver, which is cgroupfs.
		config.Linux.CgroupParent = ""
		run, err := plugin.Runtime.RunPodSandbox(t.Context(), &runtimeapi.RunPodSandboxRequest{Config: config})
		require.NoError(t, err)
		status := func() *runtimeapi.PodSandboxStatus {
			response, err := plugin.Runtime.PodSandboxStatus(t.Context(), &runtimeapi.PodSandboxStatusRequest{PodSandboxId: run.GetPodSandboxId()})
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

// dockershimPods stands in for cri-dockerd: it names, labels and networks a sandbox as that does,
// with the same CNI cache as ours.
func dockershimPods(t *testing.T, n *testbed.Node) func() oldPod {
	t.Helper()
	network, err := libcni.ConfListFromBytes([]byte(testbed.BridgeNetwork))
	require.NoError(t, err)
	cni := libcni.NewCNIConfigWithCacheDir([]string{testbed.CNIBinDir}, "/var/lib/cni/cache", nil)
	return func() oldPod {
		const name = "etcd-node"
		uid := rand.Text()
		id := n.Docker("run", "--detach", "--network=none", "--name=k8s_POD_"+name+"_kube-system_"+uid+"_0",
			"--label=io.kubernetes.docker.type=podsandbox", "--label=io.kubernetes.container.name=POD",
			"--label=io.kubernetes.pod.name="+name, "--label=io.kubernetes.pod.namespace=kube-system",
			"--label=io.kubernetes.pod.uid="+uid, testbed.PauseImage)
		attachment := &libcni.RuntimeConf{
			ContainerID: id, IfName: "eth0", NetNS: "/proc/" + n.Docker("inspect", "--format={{.State.Pid}}", id) + "/ns/net",
			Args: [][2]string{{"IgnoreUnknown", "1"}, {"K8S_POD_NAMESPACE", "kube-system"}, {"K8S_POD_NAME", name}, {"K8S_POD_INFRA_CONTAINER_ID", id}},
		}
		remove := func() {
			if _, err := os.Stat(attachment.NetNS); err == nil {
				assert.NoError(t, cni.DelNetworkList(context.WithoutCancel(t.Context()), network, attachment))
				n.Docker("rm", "--force", id)
			}
		}
		t.Cleanup(remove)
		added, err := cni.AddNetworkList(t.Context(), network, attachment)
		require.NoError(t, err)
		result, err := types100.GetResult(added)
		require.NoError(t, err)
		require.NotEmpty(t, result.IPs)
		return oldPod{
			name:    name,
			ip:      result.IPs[0].Address.IP.String(),
			running: func() bool { return n.Docker("inspect", "--format={{.State.Running}}", id) == "true" },
			remove:  remove,
		}
	}
}
