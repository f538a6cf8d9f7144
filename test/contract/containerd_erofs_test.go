package contract

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

const (
	erofsHandlers = "--runtime-handlers={compact: {snapshotter: erofs}}"
	erofsDiffer   = `[plugins."io.containerd.service.v1.diff-service"]
default = ["erofs", "walking"]
`
)

func TestErofsSnapshotter(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker chooses its own storage driver")
	n := testbed.Use(t)
	if !testbed.IsLatest() {
		server := n.NewServer(erofsHandlers)
		_, err := server.TryRunPod(server.PodConfig(), "compact")
		assertRefusal(t, err, codes.InvalidArgument, "compact", "erofs")
		return
	}
	n.Containerd.Reconfigure(testbed.DaemonConfig{Tables: erofsDiffer})

	t.Run("for the node", func(t *testing.T) { erofsLifecycle(t, "erofs-node", "", "--containerd-snapshotter=erofs") })
	// Here the pull is for overlayfs, and the first container unpacks the image again.
	t.Run("for a handler", func(t *testing.T) { erofsLifecycle(t, "erofs-handler", "compact", erofsHandlers) })
}

func erofsLifecycle(t *testing.T, namespace, handler, flag string) {
	n := testbed.Use(t)
	server := n.NewServer(flag, "--containerd-namespace="+namespace)
	ctr := func(args ...string) string {
		return n.MustRun("ctr", append([]string{"--namespace=" + namespace}, args...)...)
	}
	runPod := func(options ...testbed.PodOption) *testbed.Pod {
		pod, err := server.TryRunPod(server.PodConfig(options...), handler)
		require.NoError(t, err)
		return pod
	}
	app := n.Registry.Push(namespace+":app", testbed.ImageSpec{
		Files: map[string]testbed.File{
			"/etc/passwd": {Content: "app:x:1234:4321::/:/bin/sh\n"}, "/bin/.wh.vi": {},
			"/cache": {Dir: true, UID: 1234}, "/cache/seed": {Content: "seed", UID: 33, GID: 34},
			"/opt/app": {Symlink: "app-7"}, "/opt/app-7/data/seed": {Content: "hidden"},
		},
		Config: testbed.ImageConfig{User: "app", Volumes: map[string]struct{}{"/cache": {}, "/opt/app-7/data": {}}},
	})
	// The snapshotter gives an overlay for several layers, and the layer itself for one.
	single := n.Registry.Push(namespace+":single", testbed.ImageSpec{Scratch: true, Files: map[string]testbed.File{"/models/weights": {Content: "weights", UID: 33, GID: 34}}})
	imageVolumes := func(mappings []*runtimeapi.IDMapping) testbed.ContainerOption {
		volume := func(ref, path, subPath string) *runtimeapi.Mount {
			return &runtimeapi.Mount{
				Image: &runtimeapi.ImageSpec{Image: server.Pull(ref)}, ContainerPath: path, ImageSubPath: subPath, Readonly: true,
				UidMappings: mappings, GidMappings: mappings,
			}
		}
		return withMounts(volume(app.Ref, "/several", ""), volume(single.Ref, "/single", "models"))
	}

	before := append(inventory.MountPoints(t), "/run/netns")
	pod := runPod(testbed.PodPID(runtimeapi.NamespaceMode_POD))
	ofPause := erofsMounts(t)
	require.NotEmpty(t, ofPause)
	reader := pod.Start(testbed.Image(app.Ref), imageVolumes(nil), withSecurity(&containerSecurity{ReadonlyRootfs: true}),
		testbed.Mount(directoryWith(t, map[string]string{"seed": "pod"}), "/opt/app/data"))
	assert.Contains(t, ctr("snapshots", "--snapshotter=erofs", "ls"), reader.ID)
	assert.Equal(t, "1234:4321\n", reader.Sh("echo $(id -u):$(id -g)"))
	assert.Equal(t, "seedpod", reader.Sh("touch /cache/new && cat /cache/seed /opt/app-7/data/seed"))
	assert.Equal(t, "gone\n", reader.Sh("test -L /bin/vi || test -e /bin/vi || echo gone"))
	for _, path := range []string{"/new", "/several/cache/new", "/single/new"} {
		assert.Contains(t, reader.Exec("touch", path).Stderr, readOnlyError)
	}

	writer := pod.Start()
	writer.Sh("dd if=/dev/zero of=/file bs=1M count=2")
	assert.Contains(t, writer.Sh("grep ' / ' /proc/mounts"), "volatile")
	created := pod.Create(testbed.Image(app.Ref), imageVolumes(nil))

	server.Kill()
	server.Start()
	// The collector must find that all the mounted layers are in use.
	inUse := erofsMounts(t)
	ctr("leases", "create", "--id=collect")
	ctr("leases", "rm", "--sync", "collect")
	assert.Equal(t, inUse, erofsMounts(t))
	created.Start()
	for _, c := range []*testbed.Container{reader, created} {
		assert.Equal(t, "seedweights", c.Sh("cat /several/cache/seed /single/weights"))
	}
	statsAwaitLayer(t, server.Client, writer, 2)

	// This start fails after its layers are mounted.
	broken := pod.Create(testbed.Command("/absent"))
	_, err := server.Runtime.StartContainer(t.Context(), &runtimeapi.StartContainerRequest{ContainerId: broken.ID})
	require.ErrorContains(t, err, "/absent")

	for _, c := range []*testbed.Container{reader, created, writer} {
		c.Stop(0)
	}
	erofsAwaitMounts(t, "exited containers hold no mounts", ofPause)

	mapped := runPod(containerdUserNamespace)
	owner := mapped.Start(testbed.Image(app.Ref), imageVolumes(containerdMappings()))
	assert.Equal(t, "0:0\n33:34\n33:34\n33:34\n", owner.Sh("stat -c %u:%g /etc/passwd /cache/seed /several/cache/seed /single/weights"))

	mapped.Remove()
	pod.Remove()
	erofsAwaitMounts(t, "removed pods hold no mounts", nil)
	testbed.Eventually(t, "only the images' snapshots are left", func() error {
		if left := ctr("snapshots", "--snapshotter=erofs", "ls"); strings.Contains(left, "Active") || strings.Contains(left, "View") {
			return fmt.Errorf("there are:\n%s", left)
		}
		return nil
	})
	assert.Empty(t, slices.DeleteFunc(inventory.MountPoints(t), func(point string) bool { return slices.Contains(before, point) }))
}

// erofsMounts lists the node's mount points of erofs layers.
func erofsMounts(t *testing.T) []string {
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("erofs"))
	require.NoError(t, err)
	var points []string
	for _, mount := range mounts {
		points = append(points, mount.Mountpoint)
	}
	return points
}

func erofsAwaitMounts(t *testing.T, what string, want []string) {
	t.Helper()
	testbed.Eventually(t, what, func() error {
		if mounts := erofsMounts(t); !slices.Equal(mounts, want) {
			return fmt.Errorf("these layers are mounted: %q, and not only %q", mounts, want)
		}
		return nil
	})
}
