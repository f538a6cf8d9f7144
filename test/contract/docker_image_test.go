package contract

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// onEachDockerStore also runs the test on overlay2 where the daemon's default is containerd's store.
func onEachDockerStore(t *testing.T, test func(t *testing.T, n *testbed.Node)) {
	t.Helper()
	testbed.OnlyOn(t, testbed.Docker, "the test is about Docker's image stores")
	t.Run("default", func(t *testing.T) { test(t, testbed.Use(t)) })
	t.Run("classic", func(t *testing.T) {
		if !testbed.IsLatest() {
			t.Skip("the classic store is this Docker's default")
		}
		n := testbed.Use(t)
		n.Daemon.Reconfigure(testbed.DaemonConfig{ClassicImageStore: true})
		test(t, n)
	})
}

func TestDockerImageInUseGoesWithItsContainer(t *testing.T) {
	onEachDockerStore(t, func(t *testing.T, n *testbed.Node) {
		pushed := n.Registry.Push("docker-in-use:1", testbed.ImageSpec{Files: map[string]testbed.File{"/mark": {Content: t.Name()}}})
		id := n.Pull(pushed.Ref)
		n.Docker("tag", id, "docker-in-use-alias:2")
		c := n.RunPod().Start(testbed.Image(pushed.Ref))

		_, err := n.Images.RemoveImage(t.Context(), &runtimeapi.RemoveImageRequest{Image: &runtimeapi.ImageSpec{Image: id}})
		require.NoError(t, err)
		for _, name := range []string{id, pushed.Ref, "docker-in-use-alias:2"} {
			status, err := n.Images.ImageStatus(t.Context(), &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: name}})
			require.NoError(t, err)
			assert.Nil(t, status.GetImage(), name)
		}
		assert.NotContains(t, n.Crictl("images", "-q"), id)
		assert.Equal(t, t.Name(), c.Sh("cat /mark"))

		c.Remove()
		assert.NotContains(t, n.Docker("images", "-aq", "--no-trunc"), id)
	})
}

func TestDockerLayersAreFoundInEachStore(t *testing.T) {
	onEachDockerStore(t, func(t *testing.T, n *testbed.Node) {
		const mark = "docker-layer-mark"
		c := n.RunPod().Start(testbed.Shell("dd if=/dev/zero of=/" + mark + " bs=1M count=3"))
		c.WaitExit()
		testbed.Eventually(t, "the layer is measured", func() error {
			stats, err := n.Runtime.ContainerStats(t.Context(), &runtimeapi.ContainerStatsRequest{ContainerId: c.ID})
			if used := stats.GetStats().GetWritableLayer().GetUsedBytes().GetValue(); err == nil && used < 3<<20 {
				return fmt.Errorf("it has %d bytes", used)
			}
			return err
		})

		info, err := n.Images.ImageFsInfo(t.Context(), &runtimeapi.ImageFsInfoRequest{})
		require.NoError(t, err)
		dir := info.GetImageFilesystems()[0].GetFsId().GetMountpoint()
		assert.NotEmpty(t, n.Run("find", dir, "-xdev", "-name", mark).Stdout, "the layer is under "+dir)
	})
}

func TestDockerReadsAccountsSafely(t *testing.T) {
	const passwd = "app:x:1234:1234::/:/bin/sh\n"
	onEachDockerStore(t, func(t *testing.T, n *testbed.Node) {
		pod := n.RunPod()
		create := func(name string, files map[string]testbed.File) (*testbed.Container, error) {
			image := n.Registry.Push("docker-accounts:"+name, testbed.ImageSpec{Files: files, Config: testbed.ImageConfig{User: "app"}})
			return pod.TryStart(testbed.Image(image.Ref))
		}
		linked, err := create("linked", map[string]testbed.File{
			"/etc/passwd": {Symlink: "../../../srv/first"},
			"/srv/first":  {Symlink: "/srv/second"},
			"/srv/second": {Content: passwd},
			"/etc/group":  {Symlink: "/nowhere"},
		})
		require.NoError(t, err)
		assert.Equal(t, "1234\n", linked.Sh("id -u"))

		for name, file := range map[string]testbed.File{
			"fifo": {FIFO: true},
			"dir":  {Dir: true},
			"loop": {Symlink: "/etc/passwd"},
			"huge": {Content: strings.Repeat(passwd, 11<<20/len(passwd))},
		} {
			_, err := create(name, map[string]testbed.File{"/etc/passwd": file})
			require.ErrorContains(t, err, "InvalidArgument", name)
			require.ErrorContains(t, err, "/etc/passwd", name)
		}
		for _, name := range []string{"group", "nsswitch.conf"} {
			_, err := create(name, map[string]testbed.File{"/etc/passwd": {Content: passwd}, "/etc/" + name: {FIFO: true}})
			require.ErrorContains(t, err, "/etc/"+name+" is not a regular file")
		}
		assert.Empty(t, n.Docker("ps", "-aq", "--filter", "label=io.criserver.role=scratch"))
	})
}

func TestDockerRetagIsSeenAtOnce(t *testing.T) {
	onEachDockerStore(t, func(t *testing.T, n *testbed.Node) {
		const name = "docker-moving:1"
		lookUp := func() string {
			status, err := n.Images.ImageStatus(t.Context(), &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: name}})
			require.NoError(t, err)
			return status.GetImage().GetId()
		}
		for _, id := range []string{n.Pull(testbed.BusyboxImage), n.Pull(testbed.PauseImage)} {
			n.Docker("tag", id, name)
			assert.Equal(t, id, lookUp())
			assert.Equal(t, id, lookUp())
		}
		n.Docker("rmi", name)
		assert.Empty(t, lookUp())
	})
}
