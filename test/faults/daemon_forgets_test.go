package faults

import (
	"errors"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

// dockerd deletes a task before it saves the exit. containerd, from 1.7, discards ended tasks as it starts.
func TestExitThatTheDaemonForgot(t *testing.T) {
	n := use(t)
	cues := n.newCues()
	c := n.RunPod().Start(cues.script("await go; exit 42"))
	n.Daemon.Kill()
	n.waitNotReady()

	earliest := time.Now()
	cues.signal("go")
	n.waitUntil("the server to save the exit", func() bool { return len(inventory.Glob(n.Server.Root+"/containers/*/*exit.json")) > 0 })
	latest := time.Now()
	if testbed.IsDocker() {
		n.Ctr("tasks", "delete", c.ID)
	}
	n.Server.Kill()
	n.Daemon.Start()
	n.Server.Start()

	end := c.WaitExit()
	assert.EqualValues(t, 42, end.GetExitCode())
	assert.WithinRange(t, time.Unix(0, end.GetFinishedAt()), earliest, latest)
}

// killDaemonAfter kills the daemon when it has done a step of the call, and before it has answered.
func (i *interceptor) killDaemonAfter(matches func(step) bool, call func() error, meanwhile func()) {
	n := i.n
	n.t.Helper()
	held := i.holdThen(matches, errDaemonDead)
	result := inBackground(call)
	held.waitCaught()
	meanwhile()
	n.Daemon.Kill()
	n.waitNotReady()
	held.release()
	require.Error(n.t, result())
	i.lift()
}

func dockerStateOf(id string) string { return "/var/lib/docker/containers/" + id + "/config.v2.json" }

// cutStart kills the daemon once the container runs, before the answer to its start. dockerd starts
// a process before it saves that it has, so its record is put back to what it was.
func (n node) cutStart(cues cues, script string) *testbed.Container {
	t, steps := n.t, n.intercept()
	c := n.RunPod().Create(cues.script("echo ran >>/cues/runs; echo up; signal printed; " + script))
	dockerState := dockerStateOf(c.ID)
	beforeStart, err := os.ReadFile(dockerState)
	require.Equal(t, testbed.IsDocker(), err == nil, err)

	steps.killDaemonAfter(after(startStep(), c.ID), func() error { return n.startContainer(n.ctx(), c.ID) }, func() {
		cues.awaitPrinted()
		c.WaitOutput("up")
	})
	if testbed.IsDocker() {
		require.NoError(t, os.WriteFile(dockerState, beforeStart, 0o600))
	}
	return c
}

func (n node) requireRanOnce(c *testbed.Container, cues cues) {
	n.t.Helper()
	require.Error(n.t, n.startContainer(n.ctx(), c.ID))
	runs, err := os.ReadFile(cues.dir + "/runs")
	require.NoError(n.t, err)
	assert.Equal(n.t, "ran\n", string(runs))
}

func TestStartThatTheDaemonForgot(t *testing.T) {
	n := use(t)
	cues := n.newCues()
	c := n.cutStart(cues, "exec sleep 86400")
	n.Daemon.Start()
	n.WaitReady()

	if testbed.IsDocker() {
		end := c.WaitExit()
		assert.EqualValues(t, startErrorCode, end.GetExitCode())
		assert.Contains(t, end.GetMessage(), "starting the container")
		// Nothing would carry its output, or ever stop it.
		n.waitUntil("its process to be killed", func() bool { return !strings.Contains(n.Run("pgrep", "--list-full", "sleep").Stdout, "86400") })
	} else {
		n.waitUntil("the container to show as running", func() bool { return c.Status().GetState() == running })
	}
	n.requireRanOnce(c, cues)
}

// Undoing a start kills the process that was waiting for it, which is no exit of the container.
func TestKilledAgainWhileUndoingAStart(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker undoes its own starts")
	n := use(t)
	steps := n.intercept()
	c := n.RunPod().Create(testbed.Command("echo", "up"))
	created := steps.hold(after("Tasks/Create", c.ID))
	start := inBackground(func() error { return n.startContainer(n.ctx(), c.ID) })
	created.waitCaught()
	n.Server.Kill()
	require.Error(t, start())
	var killed atomic.Bool
	created.release()
	steps.set(func(s step) error {
		if before("Tasks/Delete", c.ID)(s) {
			killed.Store(true)
			return errors.New("the server is about to die")
		}
		return nil
	})
	n.Server.Start()
	n.waitUntil("the task to be killed", killed.Load)
	n.Server.Kill()
	steps.lift()
	n.Server.Start()
	require.NoError(t, n.startContainer(n.ctx(), c.ID))
	assert.Zero(t, c.WaitExit().GetExitCode())
}

// A shim kills the waiting process of a create that it sees cancelled. That is no exit of the command.
func TestProcessKilledBeforeItsStart(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "on Docker a start is one request, with no process that waits for us")
	n := use(t)
	steps := n.intercept()
	c := n.RunPod().Create(testbed.Command("echo", "up"))
	created := steps.hold(after("Tasks/Create", c.ID))
	start := inBackground(func() error { return n.startContainer(n.ctx(), c.ID) })
	created.waitCaught()
	n.Server.Kill()
	require.Error(t, start())
	created.release()
	steps.lift()
	n.Ctr("tasks", "kill", "--signal", "KILL", c.ID)
	n.waitUntil("the task to stop", func() bool { return strings.Contains(n.Ctr("tasks", "list"), "STOPPED") })
	n.Server.Start()

	end := c.WaitExit()
	assert.EqualValues(t, startErrorCode, end.GetExitCode())
	assert.Equal(t, "StartError", end.GetReason())
	assert.Zero(t, end.GetStartedAt())
	assert.Empty(t, stdoutOf(c))
}

func TestWholeRunThatTheDaemonForgot(t *testing.T) {
	n := use(t)
	cues := n.newCues()
	c := n.cutStart(cues, "await go; exit 42")
	n.Server.Kill()
	cues.signal("go")
	n.waitUntil("the command to end", func() bool {
		return !slices.ContainsFunc(inventory.Processes(), func(p inventory.Process) bool { return strings.Contains(p.Command, "exit 42") })
	})
	n.Daemon.Start()
	n.Server.Start()

	// containerd 1.6 keeps an ended task.
	assert.Contains(t, onBackend([]int32{startErrorCode}, []int32{unknownCode, 42}), c.WaitExit().GetExitCode())
	n.requireRanOnce(c, cues)
}
