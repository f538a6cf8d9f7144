package faults

import (
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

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
	n.waitUntil("the server to save the exit", func() bool { return len(glob(n.Server.Root+"/containers/*/*exit.json")) > 0 })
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

// dockerd starts a process before it saves that it has. containerd asks the shim.
func TestStartThatTheDaemonForgot(t *testing.T) {
	n := use(t)
	steps, cues := n.intercept(), n.newCues()
	c := n.RunPod().Create(cues.script("echo $$ >>/cues/runs; signal printed; exec sleep 86400"))
	dockerState := fmt.Sprintf("/var/lib/docker/containers/%s/config.v2.json", c.ID)
	beforeStart, err := os.ReadFile(dockerState)
	require.Equal(t, testbed.IsDocker(), err == nil, err)

	reached, released := make(chan struct{}), make(chan struct{})
	steps.set(func(s step) error {
		if !after(startStep(), c.ID)(s) {
			return nil
		}
		close(reached)
		<-released
		return errors.New("the daemon is dead")
	})
	start := inBackground(func() error { return n.startContainer(n.ctx(), c.ID) })
	<-reached
	cues.awaitPrinted()
	n.Daemon.Kill()
	n.waitNotReady()
	close(released)
	require.Error(t, start())
	steps.lift()
	if testbed.IsDocker() {
		require.NoError(t, os.WriteFile(dockerState, beforeStart, 0o600))
	}
	n.Daemon.Start()
	n.WaitReady()

	if testbed.IsDocker() {
		end := c.WaitExit()
		assert.EqualValues(t, startErrorCode, end.GetExitCode())
		assert.Contains(t, end.GetMessage(), "starting the container")
		assert.NotContains(t, n.Run("pgrep", "--list-full", "sleep").Stdout, "86400", "nothing would carry its output, or ever stop it")
	} else {
		n.waitUntil("the container to show as running", func() bool { return c.Status().GetState() == running })
	}
	require.Error(t, n.startContainer(n.ctx(), c.ID))
	runs, err := os.ReadFile(cues.dir + "/runs")
	require.NoError(t, err)
	assert.Equal(t, "1\n", string(runs), "the command ran once")
}
