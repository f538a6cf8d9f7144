package contract

import (
	"archive/tar"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/client"
	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

func TestPulledImageIsAnOrdinaryOne(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker stores its images itself")
	n := testbed.Use(t)
	image := pullPush(n, pullLargeLayer(n), pullDataLayer(n, testbed.Zstd, 1<<20), pullDataLayer(n, testbed.PlainTar, 1<<20))
	imageMustPull(t, n.Client, image.Ref)
	n.Collect()
	ours, snapshot := pullOpenNamespace(t, testbed.ContainerdNamespace()), image.ChainID()
	usage, err := ours.SnapshotService("overlayfs").Usage(t.Context(), snapshot)
	require.NoError(t, err, "the collector has taken the snapshot")
	blobs := []string{image.Digest, image.Config}
	for _, layer := range image.data {
		blobs = append(blobs, layer.Digest)
	}

	t.Run("it is recorded as by containerd's own pull", func(t *testing.T) {
		theirs := pullOpenNamespace(t, pullName())
		_, err := theirs.Pull(streamContext(t), image.Ref, client.WithPullUnpack, client.WithPullSnapshotter("overlayfs"))
		require.NoError(t, err)
		for _, blob := range blobs {
			want, err := theirs.ContentStore().Info(t.Context(), digest.Digest(blob))
			require.NoError(t, err)
			got, err := ours.ContentStore().Info(t.Context(), digest.Digest(blob))
			require.NoError(t, err)
			assert.Subset(t, got.Labels, want.Labels, blob)
		}
		want, err := theirs.SnapshotService("overlayfs").Usage(t.Context(), snapshot)
		require.NoError(t, err)
		assert.Equal(t, want.Inodes, usage.Inodes)
		assert.InEpsilon(t, want.Size, usage.Size, 0.05)
		require.NoError(t, theirs.ImageService().Delete(t.Context(), image.Ref))
	})
	t.Run("ctr runs it", func(t *testing.T) {
		command, output := image.check()
		assert.Equal(t, strings.TrimSpace(output), testbed.Use(t).Ctr(slices.Concat([]string{"run", "--rm", image.Ref, pullName()}, command)...))
	})
	t.Run("ctr exports it", func(t *testing.T) {
		file := filepath.Join(t.TempDir(), "image.tar")
		command := []string{"images", "export"}
		if testbed.IsLatest() {
			// Through the transfer service, ctr can exit before it has written all (MarshalAny in core/transfer/archive/exporter.go).
			command = append(command, "--local")
		}
		testbed.Use(t).Ctr(append(command, file, image.Ref)...)
		assert.Subset(t, pullBlobsIn(t, file), append(blobs, image.Layers[0].Digest))
	})
	t.Run("containerd's plugin runs it", func(t *testing.T) {
		plugin := containerdWithPlugin(testbed.Use(t))
		image.assertRunsIn(t, plugin, plugin.RunPod(testbed.HostNetwork))
	})
	for _, layer := range image.data {
		assert.Equal(t, len(layer.Blob), n.Registry.BytesSent(layer.Digest), "no other tool had to download")
	}
	n.WaitReady()
	imageRemove(t, n.Client, image.Ref)
	n.Collect()
	left := strings.Join(n.ImageObjects(ours.name), "\n")
	for _, name := range append(blobs, snapshot) {
		assert.NotContains(t, left, name, "the image is removed")
	}
}

// pullBlobsIn gives the digests of an exported image's blobs, and checks each against its name.
func pullBlobsIn(t *testing.T, file string) (digests []string) {
	archive, err := os.Open(file)
	require.NoError(t, err)
	defer archive.Close()
	for reader := tar.NewReader(archive); ; {
		header, err := reader.Next()
		if err == io.EOF {
			return digests
		}
		require.NoError(t, err)
		if dir, name := path.Split(header.Name); dir == "blobs/sha256/" && name != "" {
			actual, err := digest.FromReader(reader)
			require.NoError(t, err)
			assert.Equal(t, name, actual.Encoded())
			digests = append(digests, actual.String())
		}
	}
}
