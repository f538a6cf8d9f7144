package faults

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

// disk is a small filesystem.
type disk struct {
	n   node
	dir string
}

func (n node) newDisk(size string) disk {
	d := disk{n, n.t.TempDir()}
	require.NoError(n.t, unix.Mount("disk", d.dir, "tmpfs", 0, "size="+size))
	n.t.Cleanup(func() { assert.NoError(n.t, unix.Unmount(d.dir, unix.MNT_DETACH)) })
	return d
}

func (d disk) ballast() string { return filepath.Join(d.dir, "ballast") }

// fill takes all free space, until free is called or the test ends.
func (d disk) fill() {
	d.n.t.Helper()
	file, err := os.OpenFile(d.ballast(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	require.NoError(d.n.t, err)
	defer file.Close()
	d.n.t.Cleanup(d.free)
	for block := make([]byte, 1<<20); err == nil; {
		_, err = file.Write(block)
	}
	require.True(d.n.t, errors.Is(err, unix.ENOSPC), err)
}

func (d disk) free() { assert.NoError(d.n.t, os.RemoveAll(d.ballast())) }

func requireNoSpace(t *testing.T, err error) {
	t.Helper()
	requireCode(t, codes.ResourceExhausted, err)
	require.ErrorContains(t, err, "no space left on device")
}

func TestFullStateDisk(t *testing.T) {
	n := use(t)
	disk, cues := n.newDisk("8m"), n.newCues()
	root := filepath.Join(disk.dir, "root")
	n.Server.Reconfigure("--root-directory=" + root)
	pod, spare := n.RunPod(), n.RunPod(hostPort(8080))
	talker := pod.Start(cues.script("lines 1 10; await go; lines 11 8000; signal printed; await more; echo; echo healed; exec sleep 86400"))
	ending, unstarted := pod.Start(cues.script("await go; exit 42")), pod.Create()
	spare.Start()
	n.waitLines(talker, 10)
	pid := n.pidOf(talker)

	disk.fill()
	requireNoSpace(t, errorOf(n.runPod(n.ctx(), n.PodConfig())))
	requireNoSpace(t, errorOf(n.createContainer(n.ctx(), pod, pod.ContainerConfig())))
	requireNoSpace(t, n.startContainer(n.ctx(), unstarted.ID))
	cues.signal("go")
	cues.awaitPrinted()
	assert.EqualValues(t, 42, ending.WaitExit().GetExitCode())
	// Removing pods is how kubelet makes space.
	spare.Stop()
	spare.Remove()
	assert.Len(t, inventory.Leases(), 1)

	disk.fill()
	n.Server.Restart()
	n.requireListed(1, 3)
	assert.EqualValues(t, 42, ending.WaitExit().GetExitCode())

	disk.free()
	cues.signal("more")
	talker.WaitOutput("healed")
	n.requireUntouched(talker, pid)
	unstarted.Start()
	n.requireWorks()
	pod.Remove()
	n.waitUntil("the state to be empty", func() bool { return len(inventory.PodFiles(root)) == 0 })
}

func TestFullLogDisk(t *testing.T) {
	n := use(t)
	disk, cues := n.newDisk("8m"), n.newCues()
	pod := n.RunPod(func(config *runtimeapi.PodSandboxConfig) { config.LogDirectory = filepath.Join(disk.dir, "pod") })
	talker := pod.Start(cues.script("lines 1 10; await go; lines 11 8000; signal printed; exec sleep 86400"))
	ending := pod.Start(cues.script("lines 1 10; await go; lines 11 1000; exit 42"))
	n.waitLines(talker, 10)
	n.waitLines(ending, 10)

	disk.fill()
	cues.signal("go")
	cues.awaitPrinted()
	assert.EqualValues(t, 42, ending.WaitExit().GetExitCode())
	n.requireWorks()

	disk.free()
	n.waitLines(talker, 8000)
	n.waitLines(ending, 1000)
}

func TestFullDaemonDisk(t *testing.T) {
	n := use(t)
	disk, cues := n.newDisk("64m"), n.newCues()
	withOwnData(n.Daemon, testbed.IsDocker(), disk.dir, testbed.DaemonConfig{ClassicImageStore: true})
	pod := n.RunPod()
	talker := pod.Start(cues.script("await go; lines 1 8000; signal printed; await more; echo; echo healed; exec sleep 86400"))
	pid := n.pidOf(talker)
	image := &runtimeapi.ImageSpec{Image: n.Registry.Push("large:1", testbed.ImageSpec{
		Files: map[string]testbed.File{"/large": {Content: string(make([]byte, 4<<20))}},
	}).Ref}

	disk.fill()
	require.ErrorContains(t, errorOf(n.Images.PullImage(n.ctx(), &runtimeapi.PullImageRequest{Image: image})), "no space left on device")
	cues.signal("go")
	cues.awaitPrinted()
	n.requireListed(1, 1)

	disk.free()
	cues.signal("more")
	talker.WaitOutput("healed")
	n.requireUntouched(talker, pid)
	assert.Zero(t, pod.RunToExit(testbed.Image(image.GetImage()), testbed.Command("ls", "/large")).ExitCode)
}
