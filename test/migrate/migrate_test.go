// Package migrate tests `criserver migrate` under systemd and a real kubelet. It runs in the guest of `make test-vm`,
// which begins as a node of cri-dockerd if BACKEND is docker, and of containerd's CRI plugin if it is containerd.
package migrate

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func TestMain(m *testing.M) {
	if _, err := os.Stat("/mnt/criserver.deb"); err != nil || !testbed.OnHost() {
		fmt.Fprintln(os.Stderr, "these tests rewrite the machine's units, and run only in the guest: use make test-vm SUITES=migrate")
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// Each case begins and ends on the old server, so none can follow one that has failed.
func TestMigrate(t *testing.T) {
	setUpNode(t)
	testbed.Eventually(t, "kubelet to start", func() error {
		_, err := os.Stat(shared)
		return err
	})
	awaitLockers(t, oldSocket())
	for _, c := range []struct {
		name string
		test func(t *testing.T, before []string)
	}{
		{"ThereAndBack", testThereAndBack},
		{"KilledAtEachStep", testKilledAtEachStep},
		{"KilledAndUndone", testKilledAndUndone},
		{"FailedStep", testFailedStep},
		{"Interrupted", testInterrupted},
		{"OtherBackend", testOtherBackend},
	} {
		require.True(t, t.Run(c.name, func(t *testing.T) { c.test(t, requireOldNode(t)) }))
	}
}

func testThereAndBack(t *testing.T, before []string) {
	addCrashingPod(t)
	assert.Contains(t, migrate(t, "--containerd-config=/etc/containerd/config.toml"), "pod-infra-container-image: "+pauseImage)
	refusal, err := watch(t, nil, "--apply", "--log-level=debug")
	require.Error(t, err)
	assert.Contains(t, refusal, "--log-level has no effect on a move")

	plan := migrate(t)
	assert.Contains(t, plan, "pod-infra-container-image: "+pauseImage)
	fate := "stopped, with up to 5m0s to exit"
	if testbed.IsDocker() {
		fate = "adopted, with no restart"
	}
	assert.Contains(t, plan, "default/on-pod-network-testbed: "+fate)
	require.Equal(t, before, requireOldNode(t), "the plan changes nothing")

	migrate(t, "--apply")
	moved := requireMovedNode(t)
	requireKeptOnlyOnDocker(t, before, moved)
	environment := run(t, "cat", "/proc/"+run(t, "systemctl", "show", "--value", "--property=MainPID", "criserver")+"/environ")
	assert.Equal(t, !testbed.IsDocker(), slices.Contains(strings.Split(environment, "\x00"), "HTTPS_PROXY="+proxy), "criserver has the proxy where it pulls")
	assert.NotContains(t, plan+run(t, "systemctl", "show", "criserver"), "hunter2")
	assert.Contains(t, migrate(t, "--apply"), "There is nothing to do")
	require.Equal(t, moved, requireMovedNode(t))

	migrate(t, "--rollback")
	back := requireOldNode(t)
	requireRestarted(t, moved, back)
	assert.Contains(t, migrate(t, "--rollback"), "There is nothing to do")
	require.Equal(t, back, requireOldNode(t))
}

func testKilledAtEachStep(t *testing.T, before []string) {
	killAtEachStep(t, "--apply")
	moved := requireMovedNode(t)
	requireKeptOnlyOnDocker(t, before, moved)

	killAtEachStep(t, "--rollback")
	requireRestarted(t, moved, requireOldNode(t))
}

// kubelet has worked with criserver for a while when the move is undone, and has restarted a container.
func testKilledAndUndone(t *testing.T, before []string) {
	addCrashingPod(t)
	var crashed string
	_, err := watch(t, func(line string, process *os.Process) {
		if strings.HasSuffix(line, "Wait until the pods run") {
			require.NoError(t, process.Signal(syscall.SIGKILL))
			crashed = awaitCrash(t, ourSocket, awaitCrash(t, ourSocket, ""))
		}
	}, "--apply")
	require.Error(t, err)
	awaitLockers(t, ourSocket)
	requireKeptOnlyOnDocker(t, before, requirePodsOn(t, ourSocket))

	migrate(t, "--rollback")
	requireKeptOnlyOnDocker(t, before, requireOldNode(t))
	assert.NotContains(t, run(t, "docker", "ps", "--all", "--quiet", "--no-trunc")+run(t, "ctr", "--namespace", "k8s.io", "containers", "list", "--quiet"), crashed)
}

func testFailedStep(t *testing.T, before []string) {
	const dropIn = "/etc/systemd/system/criserver.service.d/fail.conf"
	writeFile(t, dropIn, "[Service]\nExecStartPre=/bin/false\nRestart=no\n")
	t.Cleanup(func() {
		assert.NoError(t, os.Remove(dropIn))
		run(t, "systemctl", "reset-failed")
	})

	output, err := watch(t, nil, "--apply")
	require.Error(t, err)
	assert.Regexp(t, "the move failed, and the node is back on .*: step start-criserver: ", output)
	run(t, "systemctl", "reset-failed")
	requireKeptOnlyOnDocker(t, before, requireOldNode(t))
}

// The signal comes once criserver has the pods and kubelet has been started on it.
func testInterrupted(t *testing.T, before []string) {
	output, err := watch(t, func(line string, process *os.Process) {
		switch {
		case strings.HasPrefix(line, "[back 1/"):
			second, err := watch(t, nil, "--apply")
			assert.Error(t, err)
			assert.Contains(t, second, "another criserver migrate is changing this node")
		case !strings.HasPrefix(line, "[back") && strings.HasSuffix(line, "Wait until the pods run"):
			require.NoError(t, process.Signal(syscall.SIGINT))
		}
	}, "--apply")
	require.Error(t, err)
	assert.Regexp(t, "the move failed, and the node is back on .*: step wait: interrupt", output)
	requireKeptOnlyOnDocker(t, before, requireOldNode(t))
}

func testOtherBackend(t *testing.T, before []string) {
	other := testbed.Docker
	if testbed.IsDocker() {
		other = testbed.Containerd
	}
	migrate(t, "--apply", "--backend="+other)
	moved := requireMovedNode(t)
	requireRestarted(t, before, moved)
	assert.Equal(t, other == testbed.Docker, strings.Contains(run(t, "docker", "ps", "--quiet", "--no-trunc"), moved[0]))
	assert.Contains(t, run(t, "cat", "/etc/containerd/config.toml"), "disabled_plugins")

	migrate(t, "--rollback")
	requireRestarted(t, moved, requireOldNode(t))
}

func requireKeptOnlyOnDocker(t *testing.T, before, after []string) {
	t.Helper()
	if testbed.IsDocker() {
		require.Equal(t, before, after, "the containers were not restarted")
	} else {
		requireRestarted(t, before, after)
	}
}

// requireOldNode checks that the node is as it was set up, and returns the IDs of its locking containers.
func requireOldNode(t *testing.T) []string {
	t.Helper()
	for path, want := range nodeFiles() {
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		require.Equal(t, want, string(content), path)
	}
	require.NoFileExists(t, "/etc/criserver/config.yaml")
	require.NoFileExists(t, "/etc/criserver/proxy.env")
	require.NoFileExists(t, "/var/lib/criserver-migrate/journal.json")
	holds, err := filepath.Glob("/etc/systemd/system/*.d/*criserver-migrate*")
	require.NoError(t, err)
	require.Empty(t, holds)
	require.Equal(t, []string{"active enabled", "inactive disabled", "inactive disabled"}, unitStates(t, "kubelet", "criserver.socket", "criserver"))
	if testbed.IsDocker() {
		require.Equal(t, []string{"active enabled", "active enabled"}, unitStates(t, "cri-docker.socket", "cri-docker"))
	}
	return requirePodsOn(t, oldSocket())
}

// requireMovedNode checks that the node is criserver's, and returns the IDs of its locking containers.
func requireMovedNode(t *testing.T) []string {
	t.Helper()
	require.Equal(t, []string{"active enabled", "active enabled", "active enabled"}, unitStates(t, "kubelet", "criserver.socket", "criserver"))
	require.Equal(t, "runtime-endpoint: "+ourSocket, run(t, "cat", "/etc/crictl.yaml"))
	if testbed.IsDocker() {
		run(t, "systemctl", "start", "cri-docker")
		require.Equal(t, []string{"inactive disabled", "inactive disabled"}, unitStates(t, "cri-docker.socket", "cri-docker"), "not even an operator starts it")
	}
	_, err := containers(t, oldSocket(), runtimeapi.ContainerState_CONTAINER_RUNNING)
	require.Error(t, err, "the old server is off")
	return requirePodsOn(t, ourSocket)
}
