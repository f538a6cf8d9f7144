package contract

import (
	"context"
	"crypto/rand"
	"fmt"
	"hash/crc32"
	"io/fs"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// pullLargeSize makes a layer of several ranges, and a last one that is short.
const pullLargeSize = 20<<20 + 12345

func pullName() string { return "pull-" + strings.ToLower(rand.Text()) }

// pullData is a layer that holds one file of random bytes, so no daemon has seen it.
type pullData struct {
	testbed.Layer
	file string
	sum  uint32
}

func pullDataLayer(n *testbed.Node, compression testbed.Compression, size int) pullData {
	content, file := make([]byte, size), pullName()
	_, _ = rand.Read(content)
	return pullData{n.Registry.Layer(compression, testbed.File{Content: string(content)}.At(file)), file, crc32.ChecksumIEEE(content)}
}

func pullLargeLayer(n *testbed.Node) pullData {
	return pullDataLayer(n, testbed.StoredGzip, pullLargeSize)
}

func pullSmallLayer(n *testbed.Node) pullData { return pullDataLayer(n, testbed.Gzip, 1000) }

// pullImage is busybox with layers of data on top.
type pullImage struct {
	testbed.LayeredImage
	data []pullData
}

func pullPush(n *testbed.Node, data ...pullData) pullImage {
	layers := []testbed.Layer{n.Registry.BusyboxLayer()}
	for _, layer := range data {
		layers = append(layers, layer.Layer)
	}
	return pullImage{n.Registry.PushLayers(pullName(), layers...), data}
}

// check is a command that reads all the image's data, and what it should print.
func (i pullImage) check() (command []string, output string) {
	command = []string{"crc32"}
	for _, layer := range i.data {
		command = append(command, "/"+layer.file)
		output += fmt.Sprintf("%08x /%s\n", layer.sum, layer.file)
	}
	return command, output
}

// assertRunsIn checks that the image is there, and that a container sees its data.
func (i pullImage) assertRunsIn(t *testing.T, server *testbed.Client, pod *testbed.Pod) {
	t.Helper()
	require.NotNil(t, imageStatus(t, server, i.Ref))
	command, output := i.check()
	assert.Equal(t, testbed.Result{Stdout: output}, pod.RunToExit(testbed.Image(i.Ref), testbed.Command(command...)))
}

// assertWhole runs the image in a pod of its own, and then removes both.
func (i pullImage) assertWhole(t *testing.T, server *testbed.Client) {
	t.Helper()
	pod := server.RunPod(testbed.HostNetwork)
	i.assertRunsIn(t, server, pod)
	pod.Remove()
	imageRemove(t, server, i.Ref)
}

// pullStart pulls in the background, until cancel is called.
func pullStart(t *testing.T, server *testbed.Client, ref string) (result <-chan error, cancel func()) {
	ctx, cancel := context.WithCancel(streamContext(t))
	done := make(chan error, 1)
	go func() {
		_, err := server.Images.PullImage(ctx, &runtimeapi.PullImageRequest{Image: imageSpec(ref)})
		done <- err
	}()
	return done, cancel
}

func pullWaitSent(t *testing.T, n *testbed.Node, blob string, bytes int) {
	t.Helper()
	testbed.Eventually(t, fmt.Sprint(bytes, " bytes of ", blob), func() error {
		if sent := n.Registry.BytesSent(blob); sent < bytes {
			return fmt.Errorf("%d were sent", sent)
		}
		return nil
	})
}

// pullNamespace is a containerd namespace of one test's own.
type pullNamespace struct {
	*client.Client
	t    *testing.T
	name string
}

func pullOpenNamespace(t *testing.T, name string) pullNamespace {
	api, err := client.New(testbed.ContainerdSocket, client.WithDefaultNamespace(name), client.WithTimeout(testbed.Patience))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, api.Close()) })
	return pullNamespace{api, t, name}
}

// pullOwnServer starts a server on an empty containerd namespace.
func pullOwnServer(t *testing.T, n *testbed.Node, flags ...string) (*testbed.Server, pullNamespace) {
	namespace := pullOpenNamespace(t, pullName())
	return netOwnServer(n, append(flags, "--containerd-namespace="+namespace.name)...), namespace
}

// tree describes each file of an unpacked image.
func (ns pullNamespace) tree(image testbed.LayeredImage) pullTree {
	ns.t.Helper()
	ctx, release, err := ns.WithLease(ns.t.Context())
	require.NoError(ns.t, err)
	defer func() { assert.NoError(ns.t, release(ctx)) }()
	mounts, err := ns.SnapshotService("overlayfs").View(ctx, pullName(), image.ChainID())
	require.NoError(ns.t, err)
	root := ns.t.TempDir()
	require.NoError(ns.t, mount.All(mounts, root))
	defer func() { assert.NoError(ns.t, mount.UnmountAll(root, 0)) }()
	return pullReadTree(ns.t, root)
}

// requireFreed waits until the collector has emptied the namespace, and checks that no unpacked file is left outside its sight.
func (ns pullNamespace) requireFreed(n *testbed.Node, server *testbed.Server, image pullImage) {
	ns.t.Helper()
	testbed.Eventually(ns.t, "the collector to free all", func() error {
		n.Collect()
		if left := n.ImageObjects(ns.name); len(left) > 0 {
			return fmt.Errorf("it leaves %q", left)
		}
		for _, layer := range image.data {
			if left := pullFind(layer.file, "/var/lib/containerd", server.Root); len(left) > 0 {
				return fmt.Errorf("it leaves %q", left)
			}
		}
		return nil
	})
}

func pullFind(name string, roots ...string) (found []string) {
	for _, root := range roots {
		// Other tests' files come and go meanwhile, so an error means nothing.
		_ = filepath.WalkDir(root, func(path string, _ fs.DirEntry, _ error) error {
			if filepath.Base(path) == name {
				found = append(found, path)
			}
			return nil
		})
	}
	return found
}
