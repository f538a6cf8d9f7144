package contract

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	snapshotsapi "github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/containerd/containerd/v2/contrib/snapshotservice"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// pullServeLazy gives containerd the proxy snapshotter "lazy" until the test ends.
func pullServeLazy(t *testing.T, n *testbed.Node) *lazySnapshotter {
	// An overlay's upper directory cannot be on every filesystem that /tmp can.
	root, err := os.MkdirTemp("/var/lib", "lazy-")
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(root)) })
	socket := filepath.Join(root, "lazy.sock")
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", socket)
	require.NoError(t, err)
	lazy, server := newLazySnapshotter(root), grpc.NewServer()
	snapshotsapi.RegisterSnapshotsServer(server, snapshotservice.FromSnapshotter(lazy))
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	// This text ends containerd's configuration, so it can begin a table of its own.
	n.Containerd.Reconfigure(testbed.DaemonConfig{PluginRuntimes: fmt.Sprintf("[proxy_plugins.lazy]\ntype = \"snapshot\"\naddress = %q\n", socket)})
	return lazy
}

func TestPullForALazySnapshotter(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker has one snapshotter for all handlers, and pulls for it itself")
	lazy := pullServeLazy(t, testbed.Use(t))
	const ofHandler, ofNode = "--runtime-handlers={runc: {snapshotter: lazy}}", "--containerd-snapshotter=lazy"
	for name, c := range map[string]struct {
		flag, handler string
		// remote is how many of the three layers the snapshotter has without a download.
		remote int
	}{
		"of a handler":                 {ofHandler, "runc", 3},
		"of the node":                  {ofNode, "", 3},
		"that has only the lower ones": {ofHandler, "runc", 2},
	} {
		t.Run(name, func(t *testing.T) {
			n := testbed.Use(t)
			server, namespace := pullOwnServer(t, n, c.flag)
			image := pullPush(n, pullSmallLayer(n), pullSmallLayer(n))
			lazy.offer(image.Layers[:c.remote])
			request := &runtimeapi.PullImageRequest{Image: &runtimeapi.ImageSpec{Image: image.Ref, RuntimeHandler: c.handler}}
			_, err := server.Images.PullImage(streamContext(t), request)
			require.NoError(t, err)
			n.Collect()

			pod, err := server.TryRunPod(server.PodConfig(testbed.HostNetwork), c.handler)
			require.NoError(t, err)
			image.assertRunsIn(t, server.Client, pod)
			var digests []string
			for _, layer := range image.Layers {
				digests = append(digests, layer.Digest)
			}
			for i, layer := range image.Layers {
				const prefix = "containerd.io/snapshot/cri."
				assert.Subset(t, lazy.labelsOf(testbed.LayeredImage{Layers: image.Layers[:i+1]}.ChainID()), map[string]string{
					prefix + "image-ref": image.Ref, prefix + "manifest-digest": image.Digest,
					prefix + "layer-digest": layer.Digest, prefix + "image-layers": strings.Join(digests[i:], ","),
				}, "the labels of layer %d", i)
				if i < c.remote {
					assert.NotContains(t, n.ImageObjects(namespace.name), "content "+layer.Digest, "layer %d", i)
				}
				// Other tests download busybox too.
				if i > 0 {
					assert.Equal(t, i >= c.remote, n.Registry.BytesSent(layer.Digest) > 0, "whether layer %d was downloaded", i)
				}
			}
			pod.Remove()
			imageRemove(t, server.Client, image.Ref)
			n.Collect()
		})
	}
}
