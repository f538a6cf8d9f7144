package contract

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"k8s.io/client-go/tools/remotecommand"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func TestDockerStagedMountLeavesItsSourceAlone(t *testing.T) {
	onDockerNode(t, func(n *testbed.Node) {
		source := t.TempDir()
		below := filepath.Join(source, "below")
		require.NoError(t, os.Mkdir(below, 0o755))
		require.NoError(t, unix.Mount("tmpfs", below, "tmpfs", 0, ""))
		defer func() { assert.NoError(t, unix.Unmount(below, unix.MNT_DETACH)) }()
		require.NoError(t, os.WriteFile(filepath.Join(below, "kept"), []byte("data"), 0o600))

		pod := n.RunPod(func(c *runtimeapi.PodSandboxConfig) { c.Linux.SecurityContext.Privileged = true })
		c := pod.Start(func(c *runtimeapi.ContainerConfig) {
			c.Linux.SecurityContext.Privileged = true
			c.Mounts = []*runtimeapi.Mount{
				{HostPath: source, ContainerPath: "/ro", Readonly: true, MountOptions: []string{"noexec", "nosuid"}},
				{HostPath: source, ContainerPath: "/shared", Propagation: runtimeapi.MountPropagation_PROPAGATION_BIDIRECTIONAL, MountOptions: []string{"nodev"}},
			}
		})
		flags := func(target string) []string {
			return strings.Split(strings.TrimSpace(c.Sh(`awk '$5 == "`+target+`" {print $6}' /proc/self/mountinfo`)), ",")
		}
		assert.Subset(t, flags("/ro"), []string{"ro", "noexec", "nosuid"})
		assert.Subset(t, flags("/shared"), []string{"rw", "nodev"})
		assert.Equal(t, "datadata", c.Sh("cat /ro/below/kept /shared/below/kept"))

		c.Remove()
		assert.FileExists(t, filepath.Join(below, "kept"))
		assert.NotContains(t, n.MustRun("cat", "/proc/self/mountinfo"), "/staged")
	})
}

// Docker 20.10 cannot use its own flag for this on a node that lacks a capability.
func TestDockerPrivilegedOnAnyNode(t *testing.T) {
	onDockerNode(t, func(n *testbed.Node) {
		pod := n.RunPod(func(c *runtimeapi.PodSandboxConfig) { c.Linux.SecurityContext.Privileged = true })
		c := pod.Start(func(c *runtimeapi.ContainerConfig) { c.Linux.SecurityContext.Privileged = true })
		c.Sh("mount -t tmpfs tmpfs /tmp && mknod /tmp/kmsg c 1 11 && true </tmp/kmsg")
		assert.Equal(t, "rw\n", c.Sh(`awk '$5 == "/sys" {print substr($6, 1, 2)}' /proc/self/mountinfo`))
		assert.NotContains(t, c.Sh("ls /sys/class/net"), "cni0")
		assert.NotContains(t, c.Sh("cat /proc/self/mountinfo"), " /proc/sys ")
		c.Sh("test -c /dev/kmsg")
	})
}

func TestDockerCDIHooksNeedTheDaemon(t *testing.T) {
	onDockerNode(t, func(n *testbed.Node) {
		mark := filepath.Join(t.TempDir(), "hooked")
		spec := fmt.Sprintf(`{"cdiVersion": "0.6.0", "kind": "docker.test/hook", "devices": [{"name": "a", "containerEdits": {
			"env": ["FROM_CDI=yes"], "hooks": [{"hookName": "createRuntime", "path": "/bin/touch", "args": ["touch", %q]}]}}]}`, mark)
		const file = "/var/run/cdi/docker-hook.json"
		require.NoError(t, os.MkdirAll(filepath.Dir(file), 0o755))
		require.NoError(t, os.WriteFile(file, []byte(spec), 0o600))
		defer func() { assert.NoError(t, os.Remove(file)) }()

		c, err := n.RunPod().TryStart(func(c *runtimeapi.ContainerConfig) {
			c.CDIDevices = []*runtimeapi.CDIDevice{{Name: "docker.test/hook=a"}}
		})
		if !testbed.IsLatest() {
			require.ErrorContains(t, err, "CDI_devices: a spec with hooks")
			require.ErrorContains(t, err, "Docker 28.2")
			return
		}
		require.NoError(t, err)
		assert.FileExists(t, mark)
		assert.Equal(t, "yes\n", c.Sh("echo $FROM_CDI"))
	})
}

// dockerLateReader stops reading from when the command has nearly ended until Docker has given up on its output.
type dockerLateReader struct {
	bytes   int
	ended   func() bool
	waitFor time.Duration
}

func (r *dockerLateReader) Write(p []byte) (int, error) {
	r.bytes += len(p)
	if r.waitFor > 0 {
		time.Sleep(time.Millisecond)
		if r.ended() {
			time.Sleep(r.waitFor)
			r.waitFor = 0
		}
	}
	return len(p), nil
}

// Docker drops what it has not sent two seconds after the exit.
func TestDockerExecOutputOutlastsTheDaemonsPatience(t *testing.T) {
	onDockerNode(t, func(n *testbed.Node) {
		shared := t.TempDir()
		c := n.RunPod().Start(testbed.Mount(shared, "/shared"))
		reader := &dockerLateReader{waitFor: 3 * time.Second, ended: func() bool {
			_, err := os.Stat(filepath.Join(shared, "ended"))
			return err == nil
		}}
		code, err := c.StreamExec(t.Context(), testbed.SPDY, remotecommand.StreamOptions{Stdout: reader},
			"sh", "-c", "dd if=/dev/zero bs=1M count=40 2>/dev/null; touch /shared/ended; exit 3")
		require.NoError(t, err)
		assert.Equal(t, 3, code)
		assert.Equal(t, 40<<20, reader.bytes)
	})
}

// The shim starts to watch for OOM kills only after the process has started.
func TestDockerSettlesAnImmediateOOMKill(t *testing.T) {
	onDockerNode(t, func(n *testbed.Node) {
		pod := n.RunPod()
		limited := func(c *runtimeapi.ContainerConfig) { c.Linux.Resources.MemoryLimitInBytes = 15 << 20 }
		for range 10 {
			status := pod.Start(limited, testbed.Command("dd", "if=/dev/zero", "of=/dev/null", "bs=64M")).WaitExit()
			assert.EqualValues(t, 137, status.GetExitCode())
			assert.Equal(t, "OOMKilled", status.GetReason())

			status = pod.Start(limited, testbed.Shell("exit 137")).WaitExit()
			assert.Equal(t, "Error", status.GetReason())
		}
		killed := pod.Start(limited)
		n.Docker("kill", killed.ID)
		assert.Equal(t, "Error", killed.WaitExit().GetReason())
	})
}

func TestDockerCrunJoinsAPIDNamespaceOnlyWithoutTimeNamespaces(t *testing.T) {
	onDockerNode(t, func(n *testbed.Node) {
		start := func() error {
			pod, err := n.TryRunPod(n.PodConfig(testbed.PodPID(runtimeapi.NamespaceMode_POD)), testbed.CrunHandler)
			require.NoError(t, err)
			defer pod.Remove()
			_, err = pod.TryStart()
			return err
		}
		if testbed.IsLatest() {
			require.ErrorContains(t, start(), `"time-namespaces": false`)
			n.Daemon.Reconfigure(testbed.DaemonConfig{Settings: map[string]json.RawMessage{
				"features": json.RawMessage(`{"containerd-snapshotter": true, "time-namespaces": false}`),
			}})
		}
		assert.NoError(t, start())
	})
}
