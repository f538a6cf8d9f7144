package cluster

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/controlplane"
	"github.com/criserver/criserver/test/testbed"
)

const (
	criSocket = "unix:///run/criserver/criserver.sock"
	// ignoredChecks judge the machine that both nodes share, and not the runtime.
	ignoredChecks = "--ignore-preflight-errors=SystemVerification,NumCPU,Mem"
)

const kubeadmConfig = `apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
nodeRegistration:
  criSocket: ` + criSocket + `
  taints: []
skipPhases: [addon/coredns]
timeouts: {controlPlaneComponentHealthCheck: %[2]s, kubeletHealthCheck: %[2]s, kubernetesAPICall: %[2]s}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: %[1]s
networking: {podSubnet: 10.244.0.0/16}
# On a busy machine a leader renews its lease too late, and exits.
controllerManager: {extraArgs: [{name: leader-elect, value: "false"}]}
scheduler: {extraArgs: [{name: leader-elect, value: "false"}]}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
# 0 leaves the size of the connection table alone, which all network namespaces share.
conntrack: {maxPerCore: 0}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
` + controlplane.SharedMachineConfig

// kubeletService is what the systemd drop-in of kubeadm's package runs.
const kubeletService = `. /var/lib/kubelet/kubeadm-flags.env
exec kubelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf \
	--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS`

func (c *cluster) kubernetesVersion() string {
	return c.controlPlane.MustRun("kubeadm", "version", "--output=short")
}

func (c *cluster) prepare() {
	c.pushImages()
	for _, node := range c.nodes() {
		assert.Equal(c.t, node.Backend, c.setting(node, "backend"))
		for _, name := range controlplane.KubeletSysctls {
			setting, private := filepath.Join("/proc/sys", name), filepath.Join("/run", filepath.Base(name))
			node.MustRun("cp", setting, private)
			node.MustRun("mount", "--bind", private, setting)
		}
		node.MustRun("sysctl", "net.ipv4.ip_forward=1")
		// kubeadm and kubelet find the node's address by its default route. Nothing has the gateway's address.
		node.MustRun("ip", "route", "add", "default", "via", "10.87.0.254")
	}
}

// setting is a value of the server's configuration on a node.
func (c *cluster) setting(node *testbed.Machine, key string) (value string) {
	var settings map[string]json.RawMessage
	require.NoError(c.t, json.Unmarshal([]byte(node.MustRun("criserver", "config", "--output=json")), &settings))
	require.NoError(c.t, json.Unmarshal(settings[key], &value), key)
	return value
}

func (c *cluster) initControlPlane() {
	config := filepath.Join(c.t.TempDir(), "kubeadm.yaml")
	require.NoError(c.t, os.WriteFile(config, fmt.Appendf(nil, kubeadmConfig, c.kubernetesVersion(), patience), 0o600))
	// A failure to find the sandbox image is logged at level 4.
	c.kubeadm(c.controlPlane, "kubeadm", "init", "--config="+config, ignoredChecks, "--v=4")
}

// checkSandboxImage reads what the preflight checks of kubeadm init said.
func (c *cluster) checkSandboxImage() {
	output := c.controlPlane.Progress("kubeadm").Output
	require.Contains(c.t, output, "using image pull policy", "preflight must reach the images")
	assert.Empty(c.t, regexp.MustCompile(`failed to detect the sandbox image.{0,200}`).FindString(output))
	// kubeadm names the image that it found if its own version has another.
	found := c.kubeadmImages()["pause"]
	if match := regexp.MustCompile(`detected that the sandbox image "(.*?)"`).FindStringSubmatch(output); match != nil {
		found = match[1]
	}
	assert.Equal(c.t, c.setting(c.controlPlane, "pod-infra-container-image"), found)
}

func (c *cluster) joinWorker() {
	join := strings.Fields(c.controlPlane.MustRun("kubeadm", "token", "create", "--print-join-command"))
	c.kubeadm(c.worker, append(join, "--cri-socket="+criSocket, ignoredChecks)...)
}

// kubeadm runs an init or a join. The node has no systemd, so this starts kubelet when kubeadm would.
func (c *cluster) kubeadm(node *testbed.Machine, command ...string) {
	node.Start("kubeadm", command...)
	var progress testbed.Progress
	c.eventually("kubeadm to configure kubelet", func() (string, bool) {
		progress = node.Progress("kubeadm")
		return progress.Output, progress.Exited || strings.Contains(progress.Output, "[kubelet-start] Starting the kubelet")
	})
	require.False(c.t, progress.Exited, "kubeadm ended early on %s", node.Name)
	node.Start("kubelet", "sh", "-euc", kubeletService)
	c.eventually("kubeadm to finish", func() (string, bool) {
		progress = node.Progress("kubeadm")
		return progress.Output, progress.Exited || node.Progress("kubelet").Exited
	})
	require.True(c.t, progress.Exited, "kubelet ended on %s", node.Name)
	require.Zero(c.t, progress.ExitCode, "kubeadm's exit code on %s", node.Name)
}

// reset runs kubeadm reset, which only warns if it cannot remove a pod, and checks that none is left.
func (c *cluster) reset(node *testbed.Machine) {
	require.NotEmpty(c.t, daemonContainers(node))
	node.Stop("kubelet")
	var result testbed.Result
	// kubeadm gives a CRI call 2 s (cmd/kubeadm/app/util/runtime/runtime.go), which a busy machine can exceed.
	c.eventually("a reset that does not time out", func() (string, bool) {
		result = node.Run("kubeadm", "reset", "--force", "--cri-socket="+criSocket)
		return result.Stderr, !strings.Contains(result.Stderr, "DeadlineExceeded")
	})
	require.Zero(c.t, result.ExitCode, result.Stderr)
	assert.NotContains(c.t, result.Stderr, "Failed to remove containers")
	assert.Empty(c.t, sh(node, "crictl pods --quiet; crictl ps --all --quiet"), "pods and containers on %s", node.Name)
	assert.Empty(c.t, daemonContainers(node), "the daemon's containers on %s", node.Name)
	assert.Empty(c.t, sh(node, "find /var/lib/cni/networks /var/run/netns -name '10.*' -o -name 'criserver-*'"),
		"addresses and network namespaces on %s", node.Name)
}

func daemonContainers(node *testbed.Machine) []string {
	if node.Backend == testbed.Docker {
		return sh(node, "docker ps --all --quiet")
	}
	return sh(node, "ctr --namespace k8s.io containers list --quiet")
}

func (c *cluster) drainWorker() {
	c.kubectlWait("drain", c.worker.Name, "--ignore-daemonsets")
	assert.Empty(c.t, sh(c.worker, "crictl ps --quiet --name web"), "the evicted pod's container")
	c.waitAnswers("the Service", c.inPod(c.controlPlane), c.serviceURL(), c.controlPlane.Name)
}

func (c *cluster) resetWorker() {
	c.reset(c.worker)
	c.kubectlWait("delete", "node", c.worker.Name)
	// The pods of the DaemonSets would otherwise pass for those of the new node.
	c.kubectl("delete", "pods", "--all-namespaces", "--field-selector=spec.nodeName="+c.worker.Name, "--force")
	// kubeadm leaves the network to the operator. The node gets another range of addresses when it joins again.
	sh(c.worker, "rm -r "+strings.Join(networkPaths, " ")+"; ip link delete cni0")
}

func (c *cluster) rejoinWorker() {
	c.joinWorker()
	c.waitAddOns()
	c.waitWeb()
	c.checkPodToPod()
	c.checkService()
	c.checkNodePort()
}

func (c *cluster) resetAll() {
	c.reset(c.worker)
	c.reset(c.controlPlane)
}
