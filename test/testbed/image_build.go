package testbed

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"path"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/require"
)

// File is an entry of an image layer: a regular file, unless one of Symlink, HardLink, Dir and FIFO is set.
type File struct {
	Content string
	// Mode is in the form that chmod takes; 0 means 0o755.
	Mode     int64
	UID, GID int

	Symlink, HardLink string
	Dir, FIFO         bool
}

// ImageConfig holds an image's Entrypoint, Cmd, Env, User, StopSignal and so on.
type ImageConfig = v1.Config

// ImageSpec describes an image: a layer of files on top of busybox.
type ImageSpec struct {
	// Files are keyed by path. Their parent directories are implied.
	Files map[string]File
	// Config gets a PATH if it has no Env, and runs sh if it has no Entrypoint or Cmd.
	Config ImageConfig
	// Scratch leaves busybox out.
	Scratch bool
}

// PushedImage is an image in the registry.
type PushedImage struct {
	// Ref names it on [RegistryHost].
	Ref string
	// Digest is its manifest's, and Layer the digest of the blob that holds its Files.
	Digest, Layer string
	// Image is its content, for writing an archive to load or import.
	Image v1.Image
}

// On names the image on another of the registry's hosts.
func (p PushedImage) On(host string) string { return host + strings.TrimPrefix(p.Ref, RegistryHost) }

// Push puts an image in the registry as repository:tag. Its top layer also holds a file /.pushed-as
// with that text, so that no daemon has the layer from another image.
func (r *Registry) Push(repositoryAndTag string, spec ImageSpec) PushedImage {
	r.t.Helper()
	files := map[string]File{".pushed-as": {Content: repositoryAndTag, Mode: 0o644}}
	maps.Copy(files, spec.Files)
	top, err := buildLayer(files)
	require.NoError(r.t, err)
	layers := []v1.Layer{top}
	if !spec.Scratch {
		base, err := busyboxLayer()
		require.NoError(r.t, err)
		layers = []v1.Layer{base, top}
	}
	image, err := buildImage(spec.Config, layers...)
	require.NoError(r.t, err)
	require.NoError(r.t, r.server.push(image, repositoryAndTag))
	digest, err := image.Digest()
	require.NoError(r.t, err)
	layer, err := top.Digest()
	require.NoError(r.t, err)
	return PushedImage{Ref: RegistryHost + "/" + repositoryAndTag, Digest: digest.String(), Layer: layer.String(), Image: image}
}

// Tag gives a pushed image a further name, and returns the reference.
func (r *Registry) Tag(image PushedImage, repositoryAndTag string) string {
	r.t.Helper()
	require.NoError(r.t, r.server.push(image.Image, repositoryAndTag))
	return RegistryHost + "/" + repositoryAndTag
}

// Variant pushes the image under another manifest, so with another digest and the same configuration.
func (r *Registry) Variant(image PushedImage, repositoryAndTag string) PushedImage {
	r.t.Helper()
	variant, isImage := mutate.Annotations(image.Image, map[string]string{"testbed.variant": repositoryAndTag}).(v1.Image)
	require.True(r.t, isImage)
	digest, err := variant.Digest()
	require.NoError(r.t, err)
	image.Image, image.Digest = variant, digest.String()
	image.Ref = r.Tag(image, repositoryAndTag)
	return image
}

func (r *registryServer) push(image v1.Image, repositoryAndTag string) error {
	ref, err := name.ParseReference(RegistryHost + "/" + repositoryAndTag)
	if err != nil {
		return err
	}
	return remote.Write(ref, image, remote.WithTransport(handlerTransport{r.store}))
}

// handlerTransport reaches a handler without a connection.
type handlerTransport struct{ http.Handler }

func (h handlerTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	incoming := request.Clone(request.Context())
	if incoming.Body == nil {
		incoming.Body = http.NoBody
	}
	defer incoming.Body.Close()
	recorder := httptest.NewRecorder()
	h.ServeHTTP(recorder, incoming)
	response := recorder.Result()
	response.Request = request
	return response, nil
}

func buildImage(config ImageConfig, layers ...v1.Layer) (v1.Image, error) {
	if config.Env == nil {
		config.Env = []string{"PATH=" + systemPath}
	}
	if config.Entrypoint == nil && config.Cmd == nil {
		config.Cmd = []string{"sh"}
	}
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		Architecture: runtime.GOARCH,
		OS:           "linux",
		Created:      v1.Time{Time: time.Date(2024, 1, 1, 0, 0, 0, 0, time.UTC)},
		RootFS:       v1.RootFS{Type: "layers"},
		Config:       config,
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(image, layers...)
}

func buildLayer(files map[string]File) (v1.Layer, error) {
	archive, err := writeArchive(entriesOf(files))
	if err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive)), nil }
	return tarball.LayerFromOpener(open, tarball.WithCompressionLevel(gzip.NoCompression), tarball.WithCompressedCaching)
}

// entriesOf lists files and their parent directories as a layer holds them.
func entriesOf(files map[string]File) []Entry {
	entries := map[string]File{}
	for name, file := range files {
		entries[path.Clean("/" + name)[1:]] = file
	}
	for _, name := range slices.Collect(maps.Keys(entries)) {
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			if _, given := entries[dir]; !given {
				entries[dir] = File{Dir: true}
			}
		}
	}
	// Parents come before their children, and hard links after everything that they may point to.
	names := slices.SortedFunc(maps.Keys(entries), func(a, b string) int {
		return cmp.Or(cmp.Compare(entries[a].HardLink, entries[b].HardLink), cmp.Compare(a, b))
	})
	ordered := make([]Entry, len(names))
	for i, name := range names {
		ordered[i] = entries[name].At(name)
	}
	return ordered
}

// At is the file as an entry of a layer. The name is taken as it is.
func (f File) At(name string) Entry { return Entry{Header: *f.header(name), Content: f.Content} }

func (f File) header(name string) *tar.Header {
	header := &tar.Header{Name: name, Mode: cmp.Or(f.Mode, 0o755), Uid: f.UID, Gid: f.GID}
	switch {
	case f.Symlink != "":
		header.Typeflag, header.Linkname = tar.TypeSymlink, f.Symlink
	case f.HardLink != "":
		header.Typeflag, header.Linkname = tar.TypeLink, strings.TrimPrefix(f.HardLink, "/")
	case f.Dir:
		header.Typeflag, header.Name = tar.TypeDir, name+"/"
	case f.FIFO:
		header.Typeflag = tar.TypeFifo
	default:
		header.Typeflag, header.Size = tar.TypeReg, int64(len(f.Content))
	}
	return header
}
