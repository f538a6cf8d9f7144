package contract

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	imagespec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

func pullGzip(t *testing.T, data []byte) []byte {
	var blob bytes.Buffer
	writer := gzip.NewWriter(&blob)
	_, err := writer.Write(data)
	require.NoError(t, err)
	require.NoError(t, writer.Close())
	return blob.Bytes()
}

// pullZstd makes a frame that declares the window, as an encoder does that is given a stream.
func pullZstd(t *testing.T, data []byte, windowLog byte) []byte {
	var blob bytes.Buffer
	writer, err := zstd.NewWriter(&blob, zstd.WithWindowSize(1<<20), zstd.WithEncoderConcurrency(1))
	require.NoError(t, err)
	_, err = writer.Write(data)
	require.NoError(t, err)
	require.NoError(t, writer.Flush())
	require.NoError(t, writer.Close())
	const windowDescriptor = 5 // RFC 8878, 3.1.1.1.2
	blob.Bytes()[windowDescriptor] = (windowLog - 10) << 3
	return blob.Bytes()
}

// Builders frame their layers in more ways than the random images do, and some mislabel them.
func TestPullUnpacksOddLayersAsContainerdDoes(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker unpacks its images itself")
	n := testbed.Use(t)
	server, ours := pullOwnServer(t, n)
	theirs := pullName()
	const gz, zst, plain = imagespec.MediaTypeImageLayerGzip, imagespec.MediaTypeImageLayerZstd, imagespec.MediaTypeImageLayer
	const dockerGzip, dockerPlain = "application/vnd.docker.image.rootfs.diff.tar.gzip", "application/vnd.docker.image.rootfs.diff.tar"
	const endMarker, lastContent = 1024, 600
	skippableFrame := []byte("\x50\x2a\x4d\x18\x04\x00\x00\x00skip")

	// Each case has an archive of its own, so that no snapshot is there already.
	archive := func(first ...testbed.Entry) []byte {
		last := testbed.File{Content: strings.Repeat("x", lastContent)}.At("last")
		return n.Registry.Layer(testbed.PlainTar, append(first, testbed.File{Content: pullName()}.At("file"), last)...).Blob
	}
	without := func(bytes int) []byte { whole := archive(); return whole[:len(whole)-bytes] }
	inGzip := func(data []byte) []byte { return pullGzip(t, data) }
	inZstd := func(data []byte) []byte { return pullZstd(t, data, 20) }
	global := testbed.Entry{Header: tar.Header{Typeflag: tar.TypeXGlobalHeader, Name: "global", PAXRecords: map[string]string{"comment": "git archive"}}}
	cases := map[string]struct {
		mediaType string
		archive   []byte
		pack      func([]byte) []byte
	}{
		"no end marker":                 {gz, without(endMarker), inGzip},
		"no padding after a file":       {gz, without(endMarker + 1024 - lastContent), inGzip},
		"the end of a file missing":     {gz, without(endMarker + 1024 - lastContent + 1), inGzip},
		"more after the end marker":     {gz, append(archive(), bytes.Repeat([]byte("more"), 100_000)...), inGzip},
		"a global header":               {gz, archive(global), inGzip},
		"no archive at all":             {gz, nil, inGzip},
		"several gzip members":          {gz, archive(), func(a []byte) []byte { return slices.Concat(inGzip(a[:700]), inGzip(nil), inGzip(a[700:])) }},
		"gzip without its checksum":     {gz, archive(), func(a []byte) []byte { blob := inGzip(a); return blob[:len(blob)-8] }},
		"several zstd frames":           {zst, archive(), func(a []byte) []byte { return slices.Concat(inZstd(a[:700]), inZstd(a[700:]), skippableFrame) }},
		"a skippable zstd frame first":  {zst, archive(), func(a []byte) []byte { return slices.Concat(skippableFrame, inZstd(a)) }},
		"zstd with a window of 128 MiB": {zst, archive(), func(a []byte) []byte { return pullZstd(t, a, 27) }},
		"plain tar labelled gzip":       {gz, archive(), slices.Clone[[]byte]},
		"zstd labelled gzip":            {dockerGzip, archive(), inZstd},
		"gzip labelled zstd":            {zst, archive(), inGzip},
		"gzip labelled plain":           {plain, archive(), inGzip},
		"gzip labelled Docker's plain":  {dockerPlain, archive(), inGzip},
	}
	accepted := 0
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			n, blob := testbed.Use(t), c.pack(c.archive)
			odd := testbed.Layer{Blob: blob, MediaType: c.mediaType, Digest: digest.FromBytes(blob).String(), DiffID: digest.FromBytes(c.archive).String()}
			image := n.Registry.PushLayers(pullName(), pullSmallLayer(n).Layer, odd)
			if pullCompare(t, server.Client, pullOpenNamespace(t, ours.name), pullOpenNamespace(t, theirs), image) {
				accepted++
			} else {
				t.Log("both refuse it")
			}
		})
	}
	assert.Greater(t, accepted, len(cases)/2)
}
