package contract

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// logsStages is a container whose script may use "await NAME" and "signal NAME", which need no server or daemon.
type logsStages struct {
	*testbed.Container
	t       *testing.T
	control string
}

func logsStartStages(t *testing.T, pod *testbed.Pod, script string) logsStages {
	control := t.TempDir()
	return logsStages{t: t, control: control, Container: pod.Start(testbed.Mount(control, "/control"), testbed.Shell(
		`await() { until [ -e /control/$1 ]; do usleep 20000; done; }; signal() { : >/control/$1; }; `+script))}
}

func (c logsStages) signal(name string) {
	require.NoError(c.t, os.WriteFile(filepath.Join(c.control, name), nil, 0o600))
}

func (c logsStages) await(name string) {
	testbed.Eventually(c.t, "the signal "+name, func() error {
		_, err := os.Stat(filepath.Join(c.control, name))
		return err
	})
}

func (c logsStages) stdoutAtExit() string {
	c.WaitExit()
	stdout, _ := c.Output()
	return stdout
}

// process returns the directory in /proc of the container's main process.
func (c logsStages) process(n *testbed.Node) string {
	reply, err := n.Runtime.ContainerStatus(c.t.Context(), &runtimeapi.ContainerStatusRequest{ContainerId: c.ID, Verbose: true})
	require.NoError(c.t, err)
	var info struct{ PID int }
	require.NoError(c.t, json.Unmarshal([]byte(reply.GetInfo()["info"]), &info))
	require.NotZero(c.t, info.PID)
	return fmt.Sprint("/proc/", info.PID)
}

// kubelet renames the old file back when it gives up on a reopen, which may be minutes later.
func TestLogsSurviveAReopenThatIsUndoneLate(t *testing.T) {
	testbed.SameOnEveryStack(t)
	const lines = 50_000
	n := testbed.Use(t)
	c := logsStartStages(t, n.RunPod(), fmt.Sprintf("echo 1; await reopened; seq 2 %d; await end", lines))
	c.WaitOutput("1")
	old := c.LogPath() + ".old"
	require.NoError(t, os.Rename(c.LogPath(), old))
	_, err := n.Runtime.ReopenContainerLog(t.Context(), &runtimeapi.ReopenContainerLogRequest{ContainerId: c.ID})
	require.NoError(t, err)
	c.signal("reopened")
	c.WaitOutput(fmt.Sprintf("\n%d\n", lines))
	time.Sleep(2500 * time.Millisecond) // Longer than the server keeps a flood for.

	n.Server.Stop()
	require.NoError(t, os.Rename(old, c.LogPath()))
	n.Server.Start()
	c.signal("end")
	logsRequireSequence(t, c.stdoutAtExit(), lines)
}

func TestLogsWhileTheDaemonIsDead(t *testing.T) {
	n := testbed.Use(t)
	pod := n.RunPod()
	const script = "echo before; await dead; echo during; signal printed; "
	stays, exits := logsStartStages(t, pod, script+"await back; echo after"), logsStartStages(t, pod, script+"exit 3")
	floods := logsStartStages(t, pod, "echo 1; await dead; seq 2 100000; await back")
	stays.WaitOutput("before")
	exits.WaitOutput("before")
	floods.WaitOutput("1")
	process := exits.process(n)

	n.Daemon.Kill()
	for _, c := range []logsStages{stays, exits, floods} {
		c.signal("dead")
	}
	stays.await("printed")
	testbed.Eventually(t, "the container to exit", func() error {
		if _, err := os.Stat(process); err == nil {
			return fmt.Errorf("%s exists", process)
		}
		return nil
	})
	n.Daemon.Start()
	n.WaitReady()
	stays.signal("back")
	floods.signal("back")

	assert.Equal(t, "before\nduring\nafter\n", stays.stdoutAtExit())
	logsRequireSequence(t, floods.stdoutAtExit(), 100_000)
	assert.EqualValues(t, 3, exits.WaitExit().GetExitCode())
	if testbed.IsDocker() {
		// The line is lost, unless the shim is so late with the exit that dockerd finds the container running.
		assert.Contains(t, []string{"before\n", "before\nduring\n"}, exits.stdoutAtExit())
	} else {
		assert.Equal(t, "before\nduring\n", exits.stdoutAtExit())
	}
}
