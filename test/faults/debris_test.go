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
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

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
	for _, dir := range glob(snapshots + "*") {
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
	bundles := glob("/run/containerd/io.containerd.runtime.v2.task/*/" + lost.ID)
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

// dockerd makes a container's layer before it saves the container, and tells the ID last.
func TestCreateThatTheDaemonForgot(t *testing.T) {
	n := use(t, graphDriverDebris()...)
	steps := n.intercept()
	pod := n.RunPod()
	pod.Start()
	known, cut := glob(dockerStateOf("*")), pod.ContainerConfig()
	var forgotten []string
	var bystander *testbed.Container
	var stranger, secondDaemons string
	create := func() error { return errorOf(n.createContainer(n.ctx(), pod, cut)) }
	steps.killDaemonAfter(after(createStep(), cut.GetMetadata().GetName()), create, func() {
		forgotten = slices.DeleteFunc(glob(dockerStateOf("*")), func(path string) bool { return slices.Contains(known, path) })
		bystander = pod.Create(testbed.Command("ls", "/image/bin/sh"), n.busyboxAt("/image"))
		if testbed.IsDocker() {
			stranger, secondDaemons = n.createStranger(), n.createStranger()
			n.Docker("cp", "/etc/hostname", secondDaemons+":/data")
		}
	})
	if testbed.IsDocker() { // On containerd we choose the ID.
		require.Len(t, forgotten, 1)
		require.NoError(t, os.Remove(forgotten[0]))
		// Of a container of another dockerd on the same containerd, this one sees only the layer.
		require.NoError(t, os.Rename(dockerStateOf(secondDaemons), dockerStateOf(secondDaemons)+".aside"))
	}
	n.Daemon.Start()
	n.WaitReady()
	n.waitUntil("the create to be settled", func() bool { return len(glob(n.Server.Root+"/docker-creates/*")) == 0 })
	bystander.Start()
	assert.Zero(t, bystander.WaitExit().GetExitCode())

	if testbed.IsDocker() {
		require.NoError(t, os.Rename(dockerStateOf(secondDaemons)+".aside", dockerStateOf(secondDaemons)))
		n.Daemon.Restart()
		n.WaitReady()
		n.Docker("start", "--attach", stranger)
		copied := filepath.Join(t.TempDir(), "data")
		n.Docker("cp", secondDaemons+":/data", copied)
		assert.FileExists(t, copied)
	}
}

// busyboxAt mounts the image as a volume, or a directory like it where Docker has no image volumes.
func (n node) busyboxAt(path string) testbed.ContainerOption {
	if testbed.IsDocker() && !testbed.IsLatest() {
		return testbed.Mount("/bin", path+"/bin")
	}
	volume := &runtimeapi.Mount{Image: &runtimeapi.ImageSpec{Image: n.Pull(testbed.BusyboxImage)}, ContainerPath: path, Readonly: true}
	return func(config *runtimeapi.ContainerConfig) { config.Mounts = append(config.Mounts, volume) }
}

func (n node) createStranger() string {
	id := strings.TrimSpace(n.Docker("create", "--network=none", testbed.BusyboxImage, "true"))
	n.t.Cleanup(func() { n.Docker("rm", "--force", id) })
	return id
}
