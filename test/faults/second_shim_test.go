package faults

import (
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

const shimSockets = "/run/containerd/s"

// withSharedShim starts the first container of the node's only pod, and returns the socket of its shim.
func (n node) withSharedShim(runPod func() *testbed.Pod) (first *testbed.Container, socket string) {
	n.t.Helper()
	if n.DockerAPIBefore(43) {
		n.t.Skip("before Docker 24 each container has a shim of its own")
	}
	before := inventory.Glob(shimSockets + "/*")
	first = runPod().Start()
	sockets := slices.DeleteFunc(inventory.Glob(shimSockets+"/*"), func(socket string) bool { return slices.Contains(before, socket) })
	require.Len(n.t, sockets, 1)
	return first, sockets[0]
}

func (n node) guardedSockets() []string {
	return slices.DeleteFunc(inventory.MountPoints(n.t), func(point string) bool { return filepath.Dir(point) != shimSockets })
}

// fillBacklog makes each connection to a frozen shim fail, as one does that takes containerd over 100 ms.
func (n node) fillBacklog(socket string) {
	for {
		conn, err := new(net.Dialer).DialContext(n.ctx(), "unix", socket)
		if errors.Is(err, syscall.EAGAIN) {
			return
		}
		require.NoError(n.t, err)
		require.NoError(n.t, conn.Close())
	}
}

func TestSlowShimIsNotReplaced(t *testing.T) {
	n := use(t)
	first, socket := n.withSharedShim(func() *testbed.Pod { return n.RunPod() })
	second, stopped := first.Pod.Create(), first.Pod.Create()
	pid, shim := n.taskAndShim(first)
	thaw := n.freezeProcess(shim)
	n.fillBacklog(socket)

	start := inBackground(func() error { return n.startContainer(n.ctx(), second.ID) })
	interrupted := inBackground(func() error { return n.startContainer(n.ctx(), stopped.ID) })
	// A stop that overtakes the start finds nothing to do.
	n.waitUntil("a stop to interrupt the start", func() bool {
		stopped.Stop(0)
		return stopped.Status().GetState() != created
	})
	assert.ErrorContains(t, interrupted(), "stopped before its start had finished")
	thaw()
	require.NoError(t, start())

	secondPID, secondShim := n.taskAndShim(second)
	assert.Equal(t, shim, secondShim)
	n.waitUntil("the guard to be lifted", func() bool { return len(n.guardedSockets()) == 0 })
	// A containerd that starts finds each task by its shim's socket.
	n.Daemon.Stop()
	n.Containerd.Kill()
	n.Containerd.Start()
	n.Daemon.Start()
	n.WaitReady()
	n.requireUntouched(first, pid)
	n.requireUntouched(second, secondPID)
}

// The audit sees that the guard goes with the pod.
func TestGuardLeftByACrashHindersNoStart(t *testing.T) {
	n := use(t)
	runtime := n.newScriptedRuntime("--pause=minimal")
	first, socket := n.withSharedShim(runtime.runPod)
	crashDuringStart := func() *testbed.Container {
		c := first.Pod.Create()
		release, start := runtime.holdDuring("create", c.ID, func() error { return n.startContainer(n.ctx(), c.ID) })
		n.Server.Kill()
		require.Error(t, start())
		release()
		n.Server.Start()
		n.WaitReady()
		require.Equal(t, []string{socket}, n.guardedSockets())
		return c
	}
	cutShort := crashDuringStart()
	// On containerd the shim leaves with these two, and cannot unlink its socket.
	require.NoError(t, errors.Join(n.removeContainer(n.ctx(), cutShort.ID), n.removeContainer(n.ctx(), first.ID)))

	assert.Equal(t, "here\n", first.Pod.Start().Sh("echo here"))
	assert.Empty(t, n.guardedSockets())
	crashDuringStart()
}

// A release that guarded no socket can have left a pod with two shims. The second leaves with its last task.
func TestSlowStartOutlastsASecondShim(t *testing.T) {
	if !testbed.IsLatest() {
		t.Skip("a shim of containerd 1.6 handles no exit during a create, so it cannot leave then")
	}
	n := use(t)
	runtime, cues := n.newScriptedRuntime("--pause=minimal"), n.newCues()
	first, socket := n.withSharedShim(runtime.runPod)
	require.NoError(t, os.Remove(socket))
	sibling, slow := first.Pod.Start(cues.script("await go; exit 7")), first.Pod.Create(testbed.Command("echo", "up"))
	_, secondShim := n.taskAndShim(sibling)
	release, start := runtime.holdDuring("create", slow.ID, func() error { return n.startContainer(n.ctx(), slow.ID) })
	cues.signal("go")
	assert.EqualValues(t, 7, sibling.WaitExit().GetExitCode())
	sibling.Remove()
	n.waitUntil("the second shim to leave", func() bool { return !alive(secondShim) })
	release()
	require.NoError(t, start())
	assert.Zero(t, slow.WaitExit().GetExitCode())
	assert.Equal(t, "up\n", stdoutOf(slow))
}
