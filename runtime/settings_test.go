package runtime

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/fake"
	"github.com/criserver/criserver/internal/cniconf"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/spec/confine"
	"github.com/criserver/criserver/proto/statev1"
)

func TestCNITemplateFollowsThePodCIDR(t *testing.T) {
	dir := t.TempDir()
	template, rendered := filepath.Join(dir, "pods.tmpl"), filepath.Join(dir, cniconf.RenderedFile)
	const text = `{"name": "pods", "type": "ptp", "subnet": "{{.PodCIDR}}"}`
	on(t, fake.Containerd, func(t *testing.T, r *rig) {
		give := func(cidr string) error {
			_, err := r.service().UpdateRuntimeConfig(t.Context(), &runtimeapi.UpdateRuntimeConfigRequest{
				RuntimeConfig: &runtimeapi.RuntimeConfig{NetworkConfig: &runtimeapi.NetworkConfig{PodCidr: cidr}},
			})
			return err
		}
		written := func() string {
			content, err := os.ReadFile(rendered)
			require.NoError(t, err)
			return string(content)
		}
		require.NoError(t, give("10.1.0.0/24"))
		require.NoError(t, os.WriteFile(template, []byte(text), 0o600))
		r.options.CNIConfTemplate, r.options.CNIConfDir = template, dir
		r.restart()
		assert.Contains(t, written(), "10.1.0.0/24", "kubelet does not repeat itself")

		require.NoError(t, os.WriteFile(rendered, []byte("edited"), 0o600))
		r.restart()
		require.NoError(t, give("10.1.0.0/24"))
		assert.Equal(t, "edited", written())

		require.NoError(t, os.Remove(template))
		require.ErrorIs(t, give("10.2.0.0/24"), errclass.WrongState)
		require.NoError(t, os.WriteFile(template, []byte(text), 0o600))
		require.NoError(t, give("10.2.0.0/24"))
		assert.Contains(t, written(), "10.2.0.0/24")
	})
}

func TestRequiredSELinuxRefusesADaemonWithoutIt(t *testing.T) {
	on(t, fake.Docker, func(t *testing.T, r *rig) {
		s := r.service()
		s.resolver.Confine.SELinux = confine.SELinux{Mode: confine.SELinuxOn, InKernel: true}
		require.ErrorContains(t, s.learn(&backend.Facts{IgnoresSELinux: true}), "selinux-enabled")
		require.NoError(t, s.learn(s.daemon.Facts()))
	})
}

func TestSandboxedRuntimeGetsTheDefaultSysctls(t *testing.T) {
	pod := func(net string, asked map[string]string) *podView {
		return viewPod(&statev1.Pod{
			Namespaces: &statev1.Namespaces{Net: net},
			Config:     &runtimeapi.PodSandboxConfig{Linux: &runtimeapi.LinuxPodSandboxConfig{Sysctls: asked}},
		})
	}
	open, closed := &Service{}, &Service{options: Options{NoUnprivilegedPorts: true, NoUnprivilegedPing: true}}
	assert.Equal(t, map[string]string{firstOpenPort: "0", pingGroups: "0 2147483647"}, open.guestSysctls(pod("/pin", nil)))
	assert.Equal(t, map[string]string{firstOpenPort: "1024", "net/ipv4/ping_group_range": "5 6"},
		closed.guestSysctls(pod("/pin", map[string]string{"net/ipv4/ping_group_range": "5 6"})))
	assert.Empty(t, closed.guestSysctls(pod("", nil)), "the node's network is not ours to change")
}

func TestEachStartPrimesTheCgroupLockUnlessThatIsOff(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		r.run(r.runPod("primed", sharedPID), "app", "sleep 1000")
		assert.EqualValues(t, 2, r.server.Load().primedStarts.Load(), "the pause container and the container")

		r.options.PrimeCgroupLock = false
		r.restart()
		r.run(r.runPod("plain", sharedPID), "app", "sleep 1000")
		assert.Zero(t, r.server.Load().primedStarts.Load())
	})
}
