package gvisor

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

// dockerWith gives Docker a runtime, as an entry of daemon.json.
func dockerWith(t *testing.T, runtime string) *testbed.Node {
	t.Helper()
	testbed.OnlyOn(t, testbed.Docker, "the runtime is one of daemon.json")
	n := testbed.Use(t)
	n.Daemon.Reconfigure(testbed.DaemonConfig{Settings: map[string]json.RawMessage{"runtimes": fmt.Appendf(nil, `{%q: %s}`, handler, runtime)}})
	n.Server.Restart()
	return n
}

// shimWith returns gVisor's shim, with these lines as runsc's flags.
func shimWith(t *testing.T, flags string) string {
	t.Helper()
	if !testbed.IsLatest() {
		t.Skip("a shim with options needs Docker 24")
	}
	config := filepath.Join(t.TempDir(), "runsc.toml")
	require.NoError(t, os.WriteFile(config, []byte("[runsc_config]\n"+flags), 0o600))
	return fmt.Sprintf(`{"runtimeType": "io.containerd.runsc.v1", "options": {"TypeUrl": "io.containerd.runsc.v1.options", "ConfigPath": %q}}`, config)
}

func TestDockerWithRunscByPathGivesTheAddressToTheFirstContainer(t *testing.T) {
	pod := runPod(t, dockerWith(t, fmt.Sprintf(`{"path": %q}`, runscPath(t))))
	server := pod.Start(testbed.Image(testbed.NginxImage), testbed.Command())
	assert.Contains(t, server.Sh("dmesg"), "gVisor")
	awaitHello(t, pod, testbed.SPDY)
	second := pod.RunToExit(testbed.Shell("dmesg; ip addr; exit 3"))
	assert.Equal(t, 3, second.ExitCode)
	assert.Contains(t, second.Stdout, "gVisor")
	assert.NotContains(t, second.Stdout, pod.IP())
}

func TestDockerWithTheShimGivesGVisorsNetworkStackNoAddress(t *testing.T) {
	pod := runPod(t, dockerWith(t, shimWith(t, "")))
	result := pod.RunToExit(testbed.Shell("dmesg; ip addr; exit 3"))
	assert.Equal(t, 3, result.ExitCode)
	assert.Contains(t, result.Stdout, "gVisor")
	assert.NotContains(t, result.Stdout, pod.IP())
}

func TestDockerWithTheShimRunsAPodOnTheKernelsNetworkStack(t *testing.T) {
	pod := runPod(t, dockerWith(t, shimWith(t, `network = "host"`)))
	server := pod.Start(testbed.Image(testbed.NginxImage), testbed.Command())
	assert.Contains(t, server.Sh("dmesg"), "gVisor")
	awaitHello(t, pod, testbed.SPDY)
	assert.Equal(t, "hello\n", pod.RunToExit(testbed.Command("wget", "-qO-", "http://"+pod.IP())).Stdout)
}
