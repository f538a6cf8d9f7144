package faults

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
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

// cutStart kills the daemon once the container runs, before the answer to its start. dockerd starts
// a process before it saves that it has, so its record is put back to what it was.
func (n node) cutStart(cues cues, script string) *testbed.Container {
	t, steps := n.t, n.intercept()
	c := n.RunPod().Create(cues.script("echo ran >>/cues/runs; echo up; signal printed; " + script))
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
	c.WaitOutput("up")
	n.Daemon.Kill()
	n.waitNotReady()
	close(released)
	require.Error(t, start())
	steps.lift()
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
		assert.NotContains(t, n.Run("pgrep", "--list-full", "sleep").Stdout, "86400", "nothing would carry its output, or ever stop it")
	} else {
		n.waitUntil("the container to show as running", func() bool { return c.Status().GetState() == running })
	}
	n.requireRanOnce(c, cues)
}

// An OCI runtime that is killed as it creates a container keeps the ID, and refuses it from then on.
func TestIDThatTheOCIRuntimeKept(t *testing.T) {
	n := use(t)
	pod := n.RunPod()
	pod.Start()
	started, removed := pod.Create(testbed.Command("echo", "up")), pod.Create()
	if !testbed.IsDocker() {
		for _, c := range []*testbed.Container{started, removed} {
			require.NoError(t, os.Mkdir("/run/containerd/runc/k8s.io/"+c.ID, 0o711))
		}
	}
	require.NoError(t, n.startContainer(n.ctx(), started.ID))
	assert.Zero(t, started.WaitExit().GetExitCode())
	removed.Remove()
	assert.NoDirExists(t, "/run/containerd/runc/k8s.io/"+removed.ID)
}

// The stand-in is a shim that hung as it started: it holds the pod's socket, and never answers.
func TestShimThatHungAsItStarted(t *testing.T) {
	n := use(t)
	pod := n.RunPod()
	first := pod.Create()
	if !testbed.IsDocker() { // There the pause container has already made the pod's shim.
		require.NoError(t, os.MkdirAll("/run/containerd/s", 0o700))
		listener := n.listen(fmt.Sprintf("/run/containerd/s/%x", sha256.Sum256([]byte(testbed.ContainerdSocket+"/k8s.io/"+pod.ID)))).(*net.UnixListener)
		socket, err := listener.File()
		require.NoError(t, err)
		listener.SetUnlinkOnClose(false)
		shim := exec.CommandContext(t.Context(), "sh", "-c", "kill -STOP $$", "-namespace", "k8s.io", "-id", first.ID)
		shim.Args[0], shim.ExtraFiles = "containerd-shim-runc-v2", []*os.File{socket}
		require.NoError(t, errors.Join(shim.Start(), socket.Close(), listener.Close()))
		go func() { _ = shim.Wait() }()
	}
	first.Remove()
	assert.Equal(t, "up\n", pod.RunToExit(testbed.Command("echo", "up")).Stdout)
}

// containerd names a snapshot's directory before it saves that the number is taken.
func TestSnapshotThatTheDaemonForgot(t *testing.T) {
	const snapshots = "/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots/"
	// dockerd keeps the empty lease of the create that failed, and does not say under which ID.
	n := use(t, onBackend([]string{"daemon: lease "}, nil)...)
	pod := n.RunPod()
	pod.Start()
	latest := 0
	for _, dir := range glob(snapshots + "*") {
		number, _ := strconv.Atoi(filepath.Base(dir))
		latest = max(latest, number)
	}
	require.NoError(t, os.MkdirAll(fmt.Sprint(snapshots, latest+1, "/fs"), 0o700))
	assert.Equal(t, "up\n", pod.RunToExit(testbed.Command("echo", "up")).Stdout)
}

// Undoing a start kills the process that was waiting for it, which is no exit of the container.
func TestKilledAgainWhileUndoingAStart(t *testing.T) {
	n := use(t)
	steps := n.intercept()
	c := n.RunPod().Create(testbed.Command("echo", "up"))
	if !testbed.IsDocker() { // There the daemon undoes its own starts.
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
	}
	require.NoError(t, n.startContainer(n.ctx(), c.ID))
	assert.Zero(t, c.WaitExit().GetExitCode())
}

func TestWholeRunThatTheDaemonForgot(t *testing.T) {
	n := use(t)
	cues := n.newCues()
	c := n.cutStart(cues, "await go; exit 42")
	n.Server.Kill()
	cues.signal("go")
	n.waitUntil("the command to end", func() bool {
		return !slices.ContainsFunc(processes(), func(p process) bool { return strings.Contains(p.command, "exit 42") })
	})
	n.Daemon.Start()
	n.Server.Start()

	// containerd 1.6 keeps an ended task.
	assert.Contains(t, onBackend([]int32{startErrorCode}, []int32{unknownCode, 42}), c.WaitExit().GetExitCode())
	n.requireRanOnce(c, cues)
}
