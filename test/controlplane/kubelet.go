package controlplane

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/criserver/criserver/test/testbed"
)

// volumePluginDir replaces a default under /usr, which the node shares with the host.
const volumePluginDir = "/var/lib/kubelet/volume-plugins"

const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: ` + NodeIP + `
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
volumePluginDir: ` + volumePluginDir + `
` + SharedMachineConfig

// SharedMachineConfig is the keys of kubelet's configuration that suit a node that shares its disk, swap and
// kernel with a development machine.
const SharedMachineConfig = `evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
failSwapOn: false
failCgroupV1: false
oomScoreAdj: 0
`

// KubeletSysctls are the machine-wide settings that kubelet rewrites, as paths below /proc/sys.
var KubeletSysctls = []string{
	"vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops", "kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes",
}

// StartKubelet runs kubelet until the test ends, and waits until the node is ready.
// config is further keys of its configuration, in YAML.
func (p *ControlPlane) StartKubelet(t *testing.T, config string, flags ...string) *testbed.Process {
	n := testbed.Use(t)
	shieldSysctls(t)
	require.NoError(t, os.WriteFile(p.file("kubelet.yaml"), []byte(kubeletConfig+config), 0o600))
	// The last kubelet's Node would still say Ready.
	n.MustRun("kubectl", "delete", "node", NodeName, "--ignore-not-found")
	kubelet := n.StartProcess("kubelet", p.Answers("http://127.0.0.1:10248/healthz"), append([]string{
		"kubelet", "--config=" + p.file("kubelet.yaml"), "--kubeconfig=" + p.file("kubeconfig"),
		"--container-runtime-endpoint=unix://" + n.Socket, "--hostname-override=" + NodeName, "--node-ip=" + NodeIP,
	}, flags...)...)
	p.WaitNodeReady(t, corev1.ConditionTrue)
	return kubelet
}

// WaitNodeReady waits until the node's Ready condition has that status.
func (p *ControlPlane) WaitNodeReady(t testing.TB, want corev1.ConditionStatus) {
	t.Helper()
	WaitFor(t, p, "the node's Ready to be "+string(want), NodePath, func(node *corev1.Node) error {
		for _, condition := range node.Status.Conditions {
			if condition.Type == corev1.NodeReady && condition.Status == want {
				return nil
			}
		}
		return fmt.Errorf("its conditions are %v", node.Status.Conditions)
	})
}

// shieldSysctls covers [KubeletSysctls] with private copies.
func shieldSysctls(t *testing.T) {
	dir := t.TempDir()
	for _, name := range KubeletSysctls {
		setting, private := filepath.Join("/proc/sys", name), filepath.Join(dir, filepath.Base(name))
		value, err := os.ReadFile(setting)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(private, value, 0o644))
		require.NoError(t, unix.Mount(private, setting, "", unix.MS_BIND, ""))
		t.Cleanup(func() { assert.NoError(t, unix.Unmount(setting, unix.MNT_DETACH)) })
	}
}
