package host

import (
	"bufio"
	"io"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// start runs a script as a session leader, as runc does, and returns once it has printed a line.
// The channel closes when every process that holds its stdout has ended.
func start(t *testing.T, script string) (*exec.Cmd, <-chan struct{}) {
	t.Helper()
	shell := exec.CommandContext(t.Context(), "sh", "-c", script)
	shell.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	stdout, err := shell.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, shell.Start())
	t.Cleanup(func() { _ = shell.Wait() })
	_, err = bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		_, _ = io.Copy(io.Discard, stdout)
	}()
	return shell, ended
}

func TestKillEndsTheWholeTree(t *testing.T) {
	for name, script := range map[string]string{
		"child":                 `sleep 120 & echo ready; wait`,
		"orphan":                `(sleep 120 &); echo ready; sleep 120`,
		"child's own session":   `setsid sh -c '(sleep 120 &); echo ready; sleep 120' & wait`,
		"leader that has ended": `sleep 120 & echo ready`,
	} {
		t.Run(name, func(t *testing.T) {
			shell, ended := start(t, script)
			require.NoError(t, kill(shell.Process.Pid, func(int) bool { return true }))
			select {
			case <-ended:
			case <-time.After(time.Minute):
				assert.Fail(t, "a process survived")
			}
		})
	}
}

func TestKillSparesProcessesOutsideTheContainer(t *testing.T) {
	shell, _ := start(t, `echo ready; exec sleep 120`)
	require.NoError(t, KillTree(shell.Process.Pid, "no-such-container"))
	require.NoError(t, shell.Process.Signal(syscall.SIGTERM))
	assert.EqualError(t, shell.Wait(), "signal: terminated")
}

func TestKillNeedsAProcessAndAContainer(t *testing.T) {
	require.Error(t, KillTree(0, "container"))
	require.Error(t, KillTree(1<<30, ""))
}
