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
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

// An OCI runtime that is killed as it creates a container keeps the ID, and refuses it from then on.
func TestIDThatTheOCIRuntimeKept(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker chooses the ID, and calls the OCI runtime itself")
	n := use(t)
	pod := n.RunPod()
	pod.Start()
	started, removed := pod.Create(testbed.Command("echo", "up")), pod.Create()
	for _, c := range []*testbed.Container{started, removed} {
		require.NoError(t, os.Mkdir("/run/containerd/runc/k8s.io/"+c.ID, 0o711))
	}
	require.NoError(t, n.startContainer(n.ctx(), started.ID))
	assert.Zero(t, started.WaitExit().GetExitCode())
	removed.Remove()
	assert.NoDirExists(t, "/run/containerd/runc/k8s.io/"+removed.ID)
}

// A daemon's late undoing of an earlier create can take the OCI runtime's state from the next. The task's
// deletion then succeeds, and frees nothing.
func TestContainerThatTheOCIRuntimeForgot(t *testing.T) {
	n := use(t)
	c := n.RunPod().Start()
	state := inventory.Glob("/run/containerd/runc/*/"+c.ID, "/run/docker/runtime-runc/*/"+c.ID)
	require.Len(t, state, 1)
	require.NoError(t, os.RemoveAll(state[0]))
	require.NoError(t, unix.Kill(n.pidOf(c), unix.SIGKILL))
	assert.EqualValues(t, killedCode, c.WaitExit().GetExitCode())
	c.Remove()
	for _, cgroup := range inventory.ContainerCgroups() {
		assert.NotEqual(t, c.ID, filepath.Base(cgroup))
	}
}

// The stand-in is a shim that hung as it started: it holds the pod's socket, and never answers.
func TestShimThatHungAsItStarted(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "on Docker the pause container has already made the pod's shim")
	n := use(t)
	pod := n.RunPod()
	first := pod.Create()
	require.NoError(t, os.MkdirAll("/run/containerd/s", 0o700))
	listener := n.listen(fmt.Sprintf("/run/containerd/s/%x", sha256.Sum256([]byte(testbed.ContainerdSocket+"/k8s.io/"+pod.ID)))).(*net.UnixListener)
	socket, err := listener.File()
	require.NoError(t, err)
	listener.SetUnlinkOnClose(false)
	shim := exec.CommandContext(t.Context(), "sh", "-c", "kill -STOP $$", "-namespace", "k8s.io", "-id", first.ID)
	shim.Args[0], shim.ExtraFiles = "containerd-shim-runc-v2", []*os.File{socket}
	require.NoError(t, errors.Join(shim.Start(), socket.Close(), listener.Close()))
	go func() { _ = shim.Wait() }()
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
	// A collection that is still due would remove the directory, and might do so once it is in use.
	n.Ctr("leases", "create", "--id", "collect")
	n.Ctr("leases", "delete", "--sync", "collect")
	latest := 0
	for _, dir := range inventory.Glob(snapshots + "*") {
		number, _ := strconv.Atoi(filepath.Base(dir))
		latest = max(latest, number)
	}
	require.NoError(t, os.MkdirAll(fmt.Sprint(snapshots, latest+1, "/fs"), 0o700))
	assert.Equal(t, "up\n", pod.RunToExit(testbed.Command("echo", "up")).Stdout)
}

// containerd removes the bundle of a create that it gives up, which the shim may still complete. The
// shim can then never delete that task, and waits for it.
func TestShimWithATaskThatItCannotDelete(t *testing.T) {
	n := use(t)
	pod := n.RunPod()
	pod.Start()
	lost := pod.Start()
	pid := n.pidOf(lost)
	bundles := inventory.Glob("/run/containerd/io.containerd.runtime.v2.task/*/" + lost.ID)
	require.Len(t, bundles, 1)

	n.Server.Kill()
	n.Daemon.Kill()
	n.Containerd.Kill()
	_ = unix.Unmount(bundles[0]+"/rootfs", unix.MNT_DETACH) // Docker mounts it elsewhere.
	require.NoError(t, os.RemoveAll(bundles[0]))
	n.Containerd.Start()
	n.Daemon.Start()
	n.Server.Start()

	lost.WaitExit()
	n.waitUntil("its process to end", func() bool { _, alive := inventory.ReadProcess(pid); return !alive })
	pod.Remove()
	n.waitUntil("the pod's shim to end", func() bool { return !slices.ContainsFunc(inventory.Processes(), inventory.Process.IsShim) })
}
