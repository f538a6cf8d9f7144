package contract

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// reloadServer sends SIGHUP, and returns whether the server took its files, and what it logged.
func reloadServer(t *testing.T, server *testbed.Server) (taken bool, log string) {
	t.Helper()
	before := len(server.Log())
	server.Signal(syscall.SIGHUP)
	testbed.Eventually(t, "the reload", func() error {
		log = server.Log()[before:]
		if taken = strings.Contains(log, "Reloaded the configuration"); !taken && !strings.Contains(log, "was not reloaded") {
			return fmt.Errorf("the log does not tell of it: %s", log)
		}
		return nil
	})
	return taken, log
}

func TestADropInIsAppliedWholeOrNotAtAll(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	dir := t.TempDir()
	write := func(name, content string) {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	server, endpoint := metricsServer(t, n, "--config-dir="+dir)
	setting := func(key string) string {
		var values map[string]json.RawMessage
		_, body := endpoint.get("/configz")
		require.NoError(t, json.Unmarshal([]byte(body), &values))
		return string(values[key])
	}
	accepted := func() float64 { return endpoint.scrape("/metrics").sum("criserver_config_last_reload_successful") }
	running := server.RunPod().Start()

	// On Docker an entry adds settings to one of the daemon's runtimes.
	handler := "installed"
	if testbed.IsDocker() {
		handler = "runc"
	}
	seesHostDevices := func() (bool, error) {
		pod, err := server.TryRunPod(server.PodConfig(privilegedPod), handler)
		if err != nil {
			return false, err
		}
		return pod.Start(withSecurity(&containerSecurity{Privileged: true})).Exec("test", "-e", "/dev/kmsg").ExitCode == 0, nil
	}
	write("10-installer.yaml", "runtime-handlers:\n  "+handler+": {privileged-without-host-devices: true}\nlog-level: trace\ncni-timeout: 1m\n")
	write("20-typo.yaml", "\nlog-fromat: json\n")
	taken, log := reloadServer(t, server)
	assert.False(t, taken)
	assert.Contains(t, log, "20-typo.yaml:2: unknown key")
	assert.Zero(t, accepted())
	assert.JSONEq(t, `"info"`, setting("log-level"))
	if sees, err := seesHostDevices(); testbed.IsDocker() {
		require.NoError(t, err)
		assert.True(t, sees)
	} else {
		require.ErrorContains(t, err, handler)
	}
	assert.NotContains(t, server.Log(), "Call served")

	write("20-typo.yaml", "")
	taken, log = reloadServer(t, server)
	assert.True(t, taken)
	assert.Contains(t, log, "Restart criserver to apply the change of cni-timeout")
	assert.InDelta(t, 1, accepted(), 0)
	assert.JSONEq(t, `"trace"`, setting("log-level"))
	assert.JSONEq(t, `"4m0s"`, setting("cni-timeout"), "it shows what is in effect")
	sees, err := seesHostDevices()
	require.NoError(t, err)
	assert.False(t, sees)
	assert.Contains(t, server.Log(), "Call served")
	assert.Equal(t, runtimeapi.ContainerState_CONTAINER_RUNNING, running.Status().GetState())
}
