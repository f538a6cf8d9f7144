package testbed

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// Process controls a daemon or a server. One that a test stops, kills or freezes runs again when
// that test ends, before the pods that the test made earlier are removed.
type Process struct {
	t       testing.TB
	program *program
}

// StartProcess runs another long-lived program on the node until the test ends, and waits until
// answers returns nil. Its log is /var/log/NAME.log. The command may start with NAME=value words.
func (n *Node) StartProcess(name string, answers func(context.Context) error, command ...string) *Process {
	n.t.Helper()
	p := &Process{n.t, newProgram(name, answers)}
	n.t.Cleanup(func() { assert.NoError(n.t, p.program.end(unix.SIGKILL)) })
	require.NoError(n.t, p.program.restartAs(launch{command: command}))
	return p
}

// Pid is the process ID, or 0 if it is not running.
func (p *Process) Pid() int { return p.program.pid() }

// Log is all that the process has logged on this node, across restarts.
func (p *Process) Log() string { return p.program.log() }

// Start starts the process as it last ran, and waits until it answers.
func (p *Process) Start() {
	p.t.Helper()
	require.NoError(p.t, p.program.start())
}

// Stop sends SIGTERM and waits for the exit.
func (p *Process) Stop() {
	p.t.Helper()
	p.reviveAtCleanup()
	require.NoError(p.t, p.program.stop())
}

// End is Stop for good, for a process that the test has started.
func (p *Process) End() {
	p.t.Helper()
	require.NoError(p.t, p.program.stop())
}

// Kill sends SIGKILL and waits for the exit.
func (p *Process) Kill() {
	p.t.Helper()
	p.reviveAtCleanup()
	require.NoError(p.t, p.program.end(unix.SIGKILL))
}

// Signal sends a signal and does not wait.
func (p *Process) Signal(signal syscall.Signal) {
	p.t.Helper()
	p.reviveAtCleanup()
	require.NoError(p.t, p.program.signal(signal))
}

// Freeze sends SIGSTOP and waits until every thread has stopped.
func (p *Process) Freeze() {
	p.t.Helper()
	p.Signal(unix.SIGSTOP)
	Eventually(p.t, p.program.name+" to freeze", func() error {
		threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", p.Pid()))
		for _, thread := range threads {
			if status, err := os.ReadFile(thread); err == nil && !strings.Contains(string(status), "State:\tT") {
				return fmt.Errorf("%s still runs", filepath.Dir(thread))
			}
		}
		return err
	})
}

// Thaw undoes Freeze.
func (p *Process) Thaw() {
	p.t.Helper()
	require.NoError(p.t, p.program.signal(unix.SIGCONT))
}

func (p *Process) reviveAtCleanup() {
	p.t.Cleanup(func() {
		if !p.program.serving() {
			assert.NoError(p.t, p.program.start())
		}
	})
}

// relaunch restarts the process in another way until the test ends.
func (p *Process) relaunch(next launch) {
	p.t.Helper()
	previous := p.program.currentLaunch()
	p.t.Cleanup(func() { assert.NoError(p.t, p.program.restartAs(previous)) })
	require.NoError(p.t, p.program.restartAs(next))
}
