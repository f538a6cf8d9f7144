package bench

import (
	"archive/tar"
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/criserver/criserver/test/testbed"
)

const megabyte = 1_000_000

// An imageSet is what one turn pulls.
type imageSet struct {
	name string
	// plan returns the layers of each image. Images that share a layer have the same pointer.
	plan func() [][]*layer
}

var (
	sixLayers = imageSet{"six-layers", func() [][]*layer { return [][]*layer{sixTrees(25_000, 500*megabyte)} }}
	oneLayer  = imageSet{"one-layer", func() [][]*layer { return [][]*layer{{{files: filesOf(sixTrees(25_000, 500*megabyte))}}} }}
	sixZstd   = imageSet{"six-zstd", func() [][]*layer {
		layers := sixTrees(25_000, 500*megabyte)
		for _, l := range layers {
			l.zstd = true
		}
		return [][]*layer{layers}
	}}
	hugeFiles = imageSet{"huge-files", func() [][]*layer { return [][]*layer{{{files: evenFiles(4, 500*megabyte)}}} }}
	largeSet  = imageSet{"large", func() [][]*layer { return [][]*layer{sixTrees(250_000, 5000*megabyte)} }}
	// tenOfSix are ten images like sixLayers that share nothing.
	tenOfSix = imageSet{"ten-of-six", func() (images [][]*layer) {
		for i := range 10 {
			images = append(images, sixTreesFrom(6*i, 25_000, 500*megabyte))
		}
		return images
	}}
	tenImages = imageSet{"ten", func() (images [][]*layer) {
		base := &layer{files: seededTree(0, 5_000, 100*megabyte)}
		for seed := range uint64(10) {
			images = append(images, []*layer{base, {files: seededTree(1+seed, 2_000, 40*megabyte)}})
		}
		return images
	}}
)

func sixTrees(count, size int) []*layer { return sixTreesFrom(0, count, size) }

func sixTreesFrom(seed, count, size int) (layers []*layer) {
	for i := range 6 {
		layers = append(layers, &layer{files: seededTree(uint64(seed+i), (count+i)/6, size/6)})
	}
	return layers
}

type layer struct {
	files []seededFile
	zstd  bool

	// These are set once it is written.
	blob   ocispec.Descriptor
	diffID digest.Digest
}

func filesOf(layers []*layer) (files []seededFile) {
	for _, l := range layers {
		files = append(files, l.files...)
	}
	return files
}

type image struct {
	ref    string
	layers []*layer
}

// layersOf returns each layer once.
func layersOf(images []image) (layers []*layer) {
	for _, image := range images {
		for _, l := range image.layers {
			if !slices.Contains(layers, l) {
				layers = append(layers, l)
			}
		}
	}
	return layers
}

// images builds a set on its first use.
func (r *registry) images(b *testing.B, set imageSet) []image {
	if built, ok := r.built[set.name]; ok {
		return built
	}
	var images []image
	for i, layers := range set.plan() {
		images = append(images, image{ref: fmt.Sprintf("%s/%s-%d:latest", r.host, set.name, i), layers: layers})
	}
	shell := shellFiles(b)
	var group errgroup.Group
	group.SetLimit(runtime.NumCPU())
	for _, l := range layersOf(images) {
		var programs map[string]testbed.File
		if slices.ContainsFunc(images, func(i image) bool { return i.layers[0] == l }) {
			programs = shell
		}
		group.Go(func() error { return r.addLayer(l, programs) })
	}
	require.NoError(b, group.Wait())
	for i, image := range images {
		r.addManifest(b, fmt.Sprintf("%s-%d", set.name, i), image.layers)
	}
	var files, size, compressed int
	for _, l := range layersOf(images) {
		files, compressed = files+len(l.files), compressed+int(l.blob.Size)
		for _, file := range l.files {
			size += file.size
		}
	}
	fmt.Printf("%s: %.0f MB in %d files, %.0f MB compressed\n", set.name, float64(size)/megabyte, files, float64(compressed)/megabyte)
	r.built[set.name] = images
	return images
}

// shellFiles are what idleScript needs.
func shellFiles(b *testing.B) map[string]testbed.File {
	files, err := testbed.ProgramFiles("busybox", "/bin/sh")
	require.NoError(b, err)
	files["/bin/sleep"] = files["/bin/sh"]
	return files
}

func (r *registry) addLayer(l *layer, programs map[string]testbed.File) error {
	file, err := os.CreateTemp(r.dir, "layer")
	if err != nil {
		return err
	}
	defer file.Close()
	blob, diff := digest.Canonical.Digester(), digest.Canonical.Digester()
	buffered := bufio.NewWriterSize(io.MultiWriter(file, blob.Hash()), 1<<20)
	var compressed io.WriteCloser = gzip.NewWriter(buffered)
	mediaType := ocispec.MediaTypeImageLayerGzip
	if l.zstd {
		mediaType = ocispec.MediaTypeImageLayerZstd
		if compressed, err = zstd.NewWriter(buffered); err != nil {
			return err
		}
	}
	if err := errors.Join(writeTar(io.MultiWriter(compressed, diff.Hash()), programs, l.files), compressed.Close(), buffered.Flush()); err != nil {
		return err
	}
	size, err := file.Seek(0, io.SeekCurrent)
	if err != nil {
		return err
	}
	l.blob, l.diffID = ocispec.Descriptor{MediaType: mediaType, Digest: blob.Digest(), Size: size}, diff.Digest()
	return os.Rename(file.Name(), r.blobPath(blob.Digest()))
}

func writeTar(to io.Writer, programs map[string]testbed.File, files []seededFile) error {
	archive := layerWriter{tar.NewWriter(to), map[string]bool{".": true}}
	for _, name := range slices.Sorted(maps.Keys(programs)) {
		content := []byte(programs[name].Content)
		if err := archive.add(tar.Header{Name: name[1:], Mode: 0o755, Size: int64(len(content))}, content); err != nil {
			return err
		}
	}
	for _, file := range files {
		if err := archive.add(tar.Header{Name: file.path, Mode: 0o644, Size: int64(file.size)}, file.content()...); err != nil {
			return err
		}
	}
	return archive.Close()
}

// layerWriter gives each directory an entry before its first file, as image builders do.
type layerWriter struct {
	*tar.Writer
	dirs map[string]bool
}

func (w layerWriter) add(header tar.Header, content ...[]byte) error {
	if dir := path.Dir(path.Clean(header.Name)); !w.dirs[dir] {
		w.dirs[dir] = true
		if err := w.add(tar.Header{Name: dir + "/", Typeflag: tar.TypeDir, Mode: 0o755}); err != nil {
			return err
		}
	}
	header.ModTime = time.Date(2024, 1, 1, 0, 0, 0, 0, time.UTC)
	if err := w.WriteHeader(&header); err != nil {
		return err
	}
	for _, piece := range content {
		if _, err := w.Write(piece); err != nil {
			return err
		}
	}
	return nil
}

func (r *registry) addManifest(b *testing.B, repository string, layers []*layer) {
	config := ocispec.Image{
		Platform: ocispec.Platform{OS: "linux", Architecture: runtime.GOARCH},
		Config:   ocispec.ImageConfig{Env: []string{"PATH=/bin"}, Cmd: []string{"sh"}},
		RootFS:   ocispec.RootFS{Type: "layers"},
	}
	manifest := ocispec.Manifest{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: ocispec.MediaTypeImageManifest}
	for _, l := range layers {
		config.RootFS.DiffIDs = append(config.RootFS.DiffIDs, l.diffID)
		manifest.Layers = append(manifest.Layers, l.blob)
	}
	text, err := json.Marshal(config)
	require.NoError(b, err)
	manifest.Config = ocispec.Descriptor{MediaType: ocispec.MediaTypeImageConfig, Digest: digest.FromBytes(text), Size: int64(len(text))}
	require.NoError(b, os.WriteFile(r.blobPath(manifest.Config.Digest), text, 0o644))
	text, err = json.Marshal(manifest)
	require.NoError(b, err)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.manifests[repository] = text
}
