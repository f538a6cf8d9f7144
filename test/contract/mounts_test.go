package contract

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

const readOnlyError = "Read-only file system"

// tmpfsAt mounts a new filesystem, which holds a file named marker, until the test ends.
func tmpfsAt(t *testing.T, dir string, propagation uintptr) string {
	t.Helper()
	require.NoError(t, os.MkdirAll(dir, 0o755))
	require.NoError(t, unix.Mount("contract", dir, "tmpfs", 0, ""))
	t.Cleanup(func() { assert.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	require.NoError(t, unix.Mount("", dir, "", propagation, ""))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "marker"), nil, 0o644))
	return dir
}

func TestMountsFollowSymbolicLinks(t *testing.T) {
	pod := useInParallel(t).RunPod()
	dir := directoryWith(t, map[string]string{"real/sub/file": "target", "not \xff UTF-8/file": "odd"})
	for link, target := range map[string]string{
		"first": filepath.Join(dir, "second"), "second": "third", "third": "real", "odd": "not \xff UTF-8", "dangling": "nowhere", "loop": "loop",
	} {
		require.NoError(t, os.Symlink(target, filepath.Join(dir, link)))
	}
	c := pod.Start(testbed.Mount(dir+"/first", "/chain"), testbed.Mount(dir+"/first/sub/file", "/through"))
	assert.Equal(t, "targettarget", c.Sh("cat /chain/sub/file /through; touch /chain/written"))
	assert.FileExists(t, dir+"/real/written")
	require.Len(t, c.Status().GetMounts(), 2)
	for i, reported := range c.Status().GetMounts() {
		assertSameMessage(t, c.Config.GetMounts()[i], reported)
	}

	for _, name := range []string{"dangling", "dangling/below", "loop"} {
		assertRefusal(t, createError(pod, testbed.Mount(dir+"/"+name, "/data")), codes.InvalidArgument, dir+"/"+name)
	}
	assert.NoFileExists(t, dir+"/nowhere")

	// A daemon's JSON cannot carry this name, and must not be given another in its place.
	if odd, err := pod.TryStart(testbed.Mount(dir+"/odd", "/odd")); err == nil {
		assert.Equal(t, "odd", odd.Sh("cat /odd/file"))
	} else {
		assertRefusal(t, err, codes.Unimplemented, "UTF-8")
	}
}

func TestMountsCreateAMissingPathOnlyWhenAsked(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	pod, dir := n.RunPod(), t.TempDir()
	missing := filepath.Join(dir, "opt/cni/bin")
	assertRefusal(t, createError(pod, testbed.Mount(missing, "/data")), codes.InvalidArgument, missing, "--create-host-paths-under", "--create-missing-host-paths")
	assert.NoDirExists(t, dir+"/opt")

	n.Server.Reconfigure("--create-missing-host-paths")
	assert.Equal(t, testbed.Result{Stdout: "755\n"}, pod.RunToExit(testbed.Mount(missing, "/data"), testbed.Shell("touch /data/plugin; stat -c %a /data")))
	assert.FileExists(t, missing+"/plugin")

	require.NoError(t, os.Symlink("nowhere", dir+"/dangling"))
	assertRefusal(t, createError(pod, testbed.Mount(dir+"/dangling", "/data")), codes.InvalidArgument, dir+"/dangling")
	assert.NoDirExists(t, dir+"/nowhere")
}

// The add-ons' paths under /opt and /lib are left out: a test node shares those with its host.
func TestMountsCreateWhatAddOnsExpect(t *testing.T) {
	testbed.SameOnEveryStack(t)
	pod := useInParallel(t).RunPod()
	own := pod.Config.GetMetadata().GetName()
	var mounts []*runtimeapi.Mount
	for _, dir := range []string{"/run/flannel", "/var/run/istio-cni", "/var/log/calico/cni", "/var/lib/calico", "/var/lib/cni/multus", "/etc/cni/multus/net.d"} {
		mounts = append(mounts, &runtimeapi.Mount{HostPath: dir + "/" + own + "/", ContainerPath: "/host" + dir})
		t.Cleanup(func() { assert.NoError(t, os.RemoveAll(dir+"/"+own)) })
	}
	c := pod.Start(withMounts(mounts...))
	for _, mount := range mounts {
		assert.Equal(t, "755\n", c.Sh("cd "+mount.GetContainerPath()+" && touch written && stat -c %a ."))
		assert.FileExists(t, mount.GetHostPath()+"written")
	}
	assertRefusal(t, createError(pod, testbed.Mount("/var/lib/"+own, "/data")), codes.InvalidArgument, "/var/lib/"+own)
}

func TestMountsCreateNothingOutsideTheListedTrees(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	dir := directoryWith(t, map[string]string{"run/sub/file": "", "usr/lib/file": "", "outside/file": ""})
	for link, target := range map[string]string{
		"var-run": dir + "/run", "lib": "usr/lib", "run/in": dir + "/run/sub", "run/out": "../outside", "run/dangling": "../outside/new",
	} {
		require.NoError(t, os.Symlink(target, filepath.Join(dir, link)))
	}
	pod := n.RunPod()
	n.Server.Reconfigure("--create-host-paths-under=" + dir + "/var-run," + dir + "/lib/modules")
	for asked, made := range map[string]string{
		"var-run/a/b": "run/a/b", "run/c": "run/c", "run/in/d": "run/sub/d", "run/sub/../e": "run/e", "lib/modules": "usr/lib/modules",
	} {
		assert.NoError(t, createError(pod, testbed.Mount(dir+"/"+asked, "/data")), asked)
		assert.DirExists(t, dir+"/"+made)
	}
	for _, asked := range []string{
		"runx", "run/../new", "run/missing/../../new", "run/out/new", "run/out/../new", "run/missing/../out/new", "run/dangling", "run/dangling/below", "lib/new",
	} {
		assertRefusal(t, createError(pod, testbed.Mount(dir+"/"+asked, "/data")), codes.InvalidArgument, dir+"/"+asked)
	}
	for _, name := range []string{"runx", "new", "run/new", "run/missing", "outside/new", "usr/lib/new"} {
		assert.NoDirExists(t, dir+"/"+name)
	}

	n.Server.Reconfigure("--create-host-paths-under=")
	assertRefusal(t, createError(pod, testbed.Mount("/run/strict-cri", "/data")), codes.InvalidArgument, "/run/strict-cri", "--create-host-paths-under")
	assert.NoDirExists(t, "/run/strict-cri")
}

func TestMountsTakeAnyPath(t *testing.T) {
	pod := useInParallel(t).RunPod()
	names := []string{"registry:5000", "0000:00:1f.2", "a,b=c", "with space ", "x:ro,z", `"quoted" \040 $HOME ü`}
	files := map[string]string{}
	for _, name := range names {
		files[name+"/file"] = name
	}
	dir := directoryWith(t, files)
	variants := map[string]*runtimeapi.Mount{"/plain/": {}, "/relabelled/": {SelinuxRelabel: true}, "/options/": {MountOptions: []string{"nodev"}}}
	var mounts []*runtimeapi.Mount
	for parent, variant := range variants {
		for _, name := range names {
			mounts = append(mounts, &runtimeapi.Mount{
				HostPath: filepath.Join(dir, name), ContainerPath: parent + name, SelinuxRelabel: variant.GetSelinuxRelabel(), MountOptions: variant.GetMountOptions(),
			})
		}
	}
	c := pod.Start(withMounts(mounts...))
	for parent := range variants {
		command, want := []string{"cat"}, ""
		for _, name := range names {
			command, want = append(command, parent+name+"/file"), want+name
		}
		assert.Equal(t, testbed.Result{Stdout: want}, c.Exec(command...), parent)
	}
}

func TestMountsReadOnlyAndNested(t *testing.T) {
	pod := useInParallel(t).RunPod()
	dir := directoryWith(t, map[string]string{"volume/sub/file": "sub", "volume/inner/hidden": "", "single": "single", "other/file": "inner", "hosts": "kubelet's"})
	c := pod.Start(withMounts(
		// A child comes before its parent here, and must not be hidden by it.
		&runtimeapi.Mount{HostPath: dir + "/other", ContainerPath: "/volume/inner"},
		&runtimeapi.Mount{HostPath: dir + "/volume", ContainerPath: "/volume/", Readonly: true},
		&runtimeapi.Mount{HostPath: dir + "/volume/sub", ContainerPath: "/sub-path", Readonly: true},
		&runtimeapi.Mount{HostPath: dir + "/single", ContainerPath: "/etc/new/single", Readonly: true},
		&runtimeapi.Mount{HostPath: dir + "/hosts", ContainerPath: "/etc/hosts"},
		// An emptyDir in memory, for a larger /dev/shm.
		&runtimeapi.Mount{HostPath: dir + "/other", ContainerPath: "/dev/shm"},
	))
	assert.Equal(t, "inner sub single kubelet's inner ", c.Sh(`for f in /volume/inner/file /sub-path/file /etc/new/single /etc/hosts /dev/shm/file; do cat $f; echo -n " "; done`))
	for _, path := range []string{"/volume/new", "/volume/sub/file", "/sub-path/new", "/etc/new/single"} {
		assert.Contains(t, c.Exec("touch", path).Stderr, readOnlyError, path)
	}
	c.Sh("touch /volume/inner/new")
	assert.FileExists(t, dir+"/other/new")

	c.Remove()
	assert.Equal(t, "sub", trimmedFile(t, dir, "volume/sub/file"), "a volume outlives its container")
}

// node-exporter mounts the node's root, which holds the daemon's own data.
func TestMountsTheNodesRootReadOnly(t *testing.T) {
	pod := useInParallel(t).RunPod()
	dir := directoryWith(t, map[string]string{"file": "the node's"})
	for _, propagation := range []runtimeapi.MountPropagation{runtimeapi.MountPropagation_PROPAGATION_PRIVATE, runtimeapi.MountPropagation_PROPAGATION_HOST_TO_CONTAINER} {
		c := pod.Start(withMounts(&runtimeapi.Mount{HostPath: "/", ContainerPath: "/host", Readonly: true, Propagation: propagation}))
		assert.Equal(t, "the node's", c.Exec("cat", "/host"+dir+"/file").Stdout)
		assert.Contains(t, mountFlagsIn(c, "/host"), "ro")
		c.Remove()
	}
	assert.FileExists(t, "/proc/self/status", "the node's own mounts outlive the container's copies")
}

func TestMountsPropagation(t *testing.T) {
	pod := useInParallel(t).RunPod(withPodSecurity(&sandboxSecurity{Privileged: true}))
	for _, test := range []struct {
		propagation    runtimeapi.MountPropagation
		options        []string
		inward, toNode bool
	}{
		{runtimeapi.MountPropagation_PROPAGATION_PRIVATE, nil, false, false},
		{runtimeapi.MountPropagation_PROPAGATION_HOST_TO_CONTAINER, nil, true, false},
		{runtimeapi.MountPropagation_PROPAGATION_BIDIRECTIONAL, nil, true, true},
		{runtimeapi.MountPropagation_PROPAGATION_BIDIRECTIONAL, []string{"nosuid"}, true, true},
	} {
		dir := tmpfsAt(t, t.TempDir(), unix.MS_SHARED)
		tmpfsAt(t, dir+"/earlier", unix.MS_SHARED)
		c := pod.Start(withSecurity(&containerSecurity{Privileged: true}),
			withMounts(&runtimeapi.Mount{HostPath: dir, ContainerPath: "/data", Propagation: test.propagation, MountOptions: test.options}))

		tmpfsAt(t, dir+"/later", unix.MS_SHARED)
		assert.Equal(t, test.inward, c.Exec("test", "-e", "/data/later/marker").ExitCode == 0, "a mount reaches the container: %+v", test)
		c.Sh("mkdir /data/own && mount -t tmpfs own /data/own && touch /data/own/marker")
		_, err := os.Stat(dir + "/own/marker")
		assert.Equal(t, test.toNode, err == nil, "a mount reaches the node: %+v", test)

		// A CSI driver's mounts must outlive the driver.
		c.Remove()
		_, err = os.Stat(dir + "/own/marker")
		assert.Equal(t, test.toNode, err == nil, "a mount outlives the container: %+v", test)
		assert.FileExists(t, dir+"/earlier/marker", "%+v", test)
		assert.FileExists(t, dir+"/later/marker", "%+v", test)
	}

	private := tmpfsAt(t, t.TempDir(), unix.MS_PRIVATE)
	for _, propagation := range []runtimeapi.MountPropagation{runtimeapi.MountPropagation_PROPAGATION_HOST_TO_CONTAINER, runtimeapi.MountPropagation_PROPAGATION_BIDIRECTIONAL} {
		err := createError(pod, withMounts(&runtimeapi.Mount{HostPath: private, ContainerPath: "/data", Propagation: propagation}))
		assertRefusal(t, err, codes.FailedPrecondition, "propagation", private, "shared")
	}
}

func TestMountsAreRecursivelyReadOnlyOnlyWhenAsked(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	dir := tmpfsAt(t, t.TempDir(), unix.MS_SHARED)
	tmpfsAt(t, dir+"/below", unix.MS_SHARED)
	offered := !n.DockerAPIBefore(44)
	assert.Equal(t, offered, advertisedHandlers(t, n.Client)[""].GetRecursiveReadOnlyMounts())

	for _, options := range [][]string{nil, {"noexec"}} {
		mount := &runtimeapi.Mount{HostPath: dir, ContainerPath: "/data", Readonly: true, MountOptions: options}
		c := pod.Start(withMounts(mount))
		assert.Contains(t, c.Exec("touch", "/data/marker").Stderr, readOnlyError)
		c.Sh("touch /data/below/marker")

		mount.RecursiveReadOnly = true
		if !offered {
			assertRefusal(t, createError(pod, withMounts(mount)), codes.Unimplemented, "recursive_read_only", "25")
			continue
		}
		c = pod.Start(withMounts(mount))
		assert.Contains(t, c.Exec("touch", "/data/marker").Stderr, readOnlyError)
		assert.Contains(t, c.Exec("touch", "/data/below/marker").Stderr, readOnlyError)
		assert.True(t, c.Status().GetMounts()[0].GetRecursiveReadOnly())
	}
	assert.NoError(t, os.WriteFile(dir+"/below/marker", nil, 0o644), "the node's own mount stays writable")
}

func TestMountsOptions(t *testing.T) {
	n := useInParallel(t)
	assert.True(t, runtimeStatus(t, n.Client).GetFeatures().GetMountOptions())
	dir := tmpfsAt(t, t.TempDir(), unix.MS_SHARED)
	require.NoError(t, os.WriteFile(dir+"/script", []byte("#!/bin/sh\necho ran\n"), 0o755))
	options := []string{"noexec", "nosuid", "nodev"}
	c := n.RunPod().Start(withMounts(
		&runtimeapi.Mount{HostPath: dir, ContainerPath: "/plain"},
		&runtimeapi.Mount{HostPath: dir, ContainerPath: "/writable", MountOptions: options},
		&runtimeapi.Mount{HostPath: dir, ContainerPath: "/read-only", MountOptions: options, Readonly: true},
		&runtimeapi.Mount{HostPath: dir + "/script", ContainerPath: "/file", MountOptions: options},
	))
	assert.Equal(t, "ran\n", c.Sh("/plain/script"))
	assert.Contains(t, c.Exec("sh", "-c", "/writable/script").Stderr, "Permission denied")
	for path, access := range map[string]string{"/writable": "rw", "/read-only": "ro", "/file": "rw"} {
		assert.Subset(t, mountFlagsIn(c, path), append([]string{access}, options...), path)
	}
	assert.Equal(t, options, c.Status().GetMounts()[1].GetMountOptions())
	assert.Equal(t, "ran", n.MustRun(dir+"/script"), "the node's own mount is unchanged")
}

func TestMountsImageVolumes(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	ref := n.Registry.Push("volume:data", testbed.ImageSpec{Scratch: true, Files: map[string]testbed.File{
		"/top": {Content: "top"}, "/models/v1/weights": {Content: "weights"}, "/models/current": {Symlink: "/models/v1"},
	}}).Ref
	volume := func(image, path, subPath string) *runtimeapi.Mount {
		return &runtimeapi.Mount{Image: &runtimeapi.ImageSpec{Image: image}, ContainerPath: path, ImageSubPath: subPath, Readonly: true}
	}
	assertRefusal(t, createError(pod, withMounts(volume(ref+"-never-pulled", "/data", ""))), codes.NotFound, ref)
	id := n.Pull(ref)
	writable := volume(id, "/data", "")
	writable.Readonly = false
	assertRefusal(t, createError(pod, withMounts(writable)), codes.InvalidArgument, "readonly")
	assertRefusal(t, createError(pod, withMounts(volume(id, "/data", "models/../.."))), codes.InvalidArgument, "image_sub_path")
	if n.DockerAPIBefore(48) {
		assertRefusal(t, createError(pod, withMounts(volume(id, "/data", ""))), codes.Unimplemented, "image volume", "Docker 28")
		return
	}
	assertRefusal(t, createError(pod, withMounts(volume(id, "/data", "models/v2"))), codes.InvalidArgument, "image_sub_path", "models/v2")

	mounts := withMounts(volume(ref, "/whole", ""), volume(id, "/part", "models/v1"), volume(id, "/linked", "models/current"))
	first, second := pod.Start(mounts), pod.Start(mounts)
	for _, reported := range first.Status().GetMounts() {
		assert.Equal(t, id, reported.GetImage().GetImageRef())
		assert.Empty(t, reported.GetHostPath())
		assert.Contains(t, first.Exec("touch", reported.GetContainerPath()+"/new").Stderr, readOnlyError)
	}
	assert.Equal(t, "models/v1", first.Status().GetMounts()[1].GetImageSubPath())
	first.Remove()
	assert.Equal(t, "topweightsweights", second.Sh("cat /whole/top /part/weights /linked/weights"))
}

func TestMountsOfAnImagesOwnVolumes(t *testing.T) {
	n := useInParallel(t)
	image := n.Registry.Push("volume:declared", testbed.ImageSpec{
		Files:  map[string]testbed.File{"/cache/seed": {Content: "image"}, "/data/seed": {Content: "image"}},
		Config: testbed.ImageConfig{Volumes: map[string]struct{}{"/cache": {}, "/data": {}}},
	})
	c := n.RunPod().Start(testbed.Image(image.Ref), testbed.Mount(directoryWith(t, map[string]string{"seed": "pod"}), "/data"),
		withSecurity(&containerSecurity{ReadonlyRootfs: true}))
	assert.Equal(t, "imagepod", c.Sh("touch /cache/new && cat /cache/seed /data/seed"))
}
