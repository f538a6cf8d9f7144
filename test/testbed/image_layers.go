package testbed

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	chain "github.com/opencontainers/image-spec/identity"
	"github.com/opencontainers/image-spec/specs-go"
	imagespec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"
)

// Entry is one entry of a layer's archive.
type Entry struct {
	tar.Header
	Content string
}

// Compression is how a layer's archive is packed.
type Compression string

// The ways in which a layer can be packed.
const (
	Gzip     Compression = "gzip"
	Zstd     Compression = "zstd"
	PlainTar Compression = "plain tar"
	// StoredGzip is gzip as it comes out for random data, without the cost of trying to compress that.
	StoredGzip Compression = "stored gzip"
)

var layerMediaTypes = map[Compression]string{
	Gzip: imagespec.MediaTypeImageLayerGzip, StoredGzip: imagespec.MediaTypeImageLayerGzip,
	Zstd: imagespec.MediaTypeImageLayerZstd, PlainTar: imagespec.MediaTypeImageLayer,
}

// Layer is a blob and what an image says of it. A test may make the two disagree.
type Layer struct {
	Blob           []byte
	MediaType      string
	Digest, DiffID string
}

// Layer makes a layer of exactly these entries, in this order.
func (r *Registry) Layer(compression Compression, entries ...Entry) Layer {
	r.t.Helper()
	archive, err := writeArchive(entries)
	require.NoError(r.t, err)
	blob, err := compression.compress(archive)
	require.NoError(r.t, err)
	return Layer{Blob: blob, MediaType: layerMediaTypes[compression], Digest: digest.FromBytes(blob).String(), DiffID: digest.FromBytes(archive).String()}
}

// BusyboxLayer is the only layer of [BusyboxImage].
func (r *Registry) BusyboxLayer() Layer {
	r.t.Helper()
	layer, err := busyboxLayer()
	require.NoError(r.t, err)
	compressed, err := layer.Compressed()
	require.NoError(r.t, err)
	defer compressed.Close()
	blob, err := io.ReadAll(compressed)
	require.NoError(r.t, err)
	diffID, err := layer.DiffID()
	require.NoError(r.t, err)
	return Layer{Blob: blob, MediaType: layerMediaTypes[Gzip], Digest: digest.FromBytes(blob).String(), DiffID: diffID.String()}
}

func writeArchive(entries []Entry) ([]byte, error) {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, entry := range entries {
		entry.Size = int64(len(entry.Content))
		if err := writer.WriteHeader(&entry.Header); err != nil {
			return nil, err
		}
		if _, err := io.WriteString(writer, entry.Content); err != nil {
			return nil, err
		}
	}
	err := writer.Close()
	return archive.Bytes(), err
}

func (c Compression) compress(archive []byte) ([]byte, error) {
	var blob bytes.Buffer
	var writer io.WriteCloser
	var err error
	switch c {
	case Gzip:
		writer, err = gzip.NewWriterLevel(&blob, gzip.BestSpeed)
	case StoredGzip:
		blob.Grow(len(archive) + len(archive)/1000)
		writer, err = gzip.NewWriterLevel(&blob, gzip.NoCompression)
	case Zstd:
		writer, err = zstd.NewWriter(&blob, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1), zstd.WithLowerEncoderMem(true))
	default:
		return archive, nil
	}
	if err != nil {
		return nil, err
	}
	if _, err := writer.Write(archive); err != nil {
		return nil, err
	}
	err = writer.Close()
	return blob.Bytes(), err
}

// LayeredImage is an image that [Registry.PushLayers] has put in the registry.
type LayeredImage struct {
	// Ref names it on [RegistryHost].
	Ref string
	// Digest is its manifest's, and Config its configuration's.
	Digest, Config string
	Layers         []Layer
}

// ChainID names the snapshot that has all its layers.
func (i LayeredImage) ChainID() string { return chain.ChainID(diffIDs(i.Layers)).String() }

func diffIDs(layers []Layer) (ids []digest.Digest) {
	for _, layer := range layers {
		ids = append(ids, digest.Digest(layer.DiffID))
	}
	return ids
}

// PushLayers puts an OCI image of these layers in the registry as repository:latest, until the test ends.
// Unlike those of [Registry.Push], its layers are served in ranges to a client that asks, and no [Mirror] has them.
func (r *Registry) PushLayers(repository string, layers ...Layer) LayeredImage {
	r.t.Helper()
	base := "/v2/" + repository
	config, err := json.Marshal(imagespec.Image{
		Platform: imagespec.Platform{Architecture: runtime.GOARCH, OS: "linux"},
		Config:   imagespec.ImageConfig{Env: []string{"PATH=" + systemPath}, Cmd: []string{"sh"}, Labels: map[string]string{"testbed.image": repository}},
		RootFS:   imagespec.RootFS{Type: "layers", DiffIDs: diffIDs(layers)},
	})
	require.NoError(r.t, err)
	manifest := imagespec.Manifest{
		Versioned: specs.Versioned{SchemaVersion: 2},
		MediaType: imagespec.MediaTypeImageManifest,
		Config:    imagespec.Descriptor{MediaType: imagespec.MediaTypeImageConfig, Digest: digest.FromBytes(config), Size: int64(len(config))},
	}
	for _, layer := range layers {
		manifest.Layers = append(manifest.Layers, imagespec.Descriptor{MediaType: layer.MediaType, Digest: digest.Digest(layer.Digest), Size: int64(len(layer.Blob))})
		path := base + "/blobs/" + layer.Digest
		r.server.layers.Store(path, layer)
		r.t.Cleanup(func() { r.server.layers.Delete(path) })
	}
	text, err := json.Marshal(manifest)
	require.NoError(r.t, err)
	r.upload(http.MethodPost, base+"/blobs/uploads/?digest="+manifest.Config.Digest.String(), manifest.Config.MediaType, config)
	r.upload(http.MethodPut, base+"/manifests/latest", manifest.MediaType, text)
	return LayeredImage{
		Ref: RegistryHost + "/" + repository + ":latest", Digest: digest.FromBytes(text).String(), Config: manifest.Config.Digest.String(), Layers: layers,
	}
}

func (r *Registry) upload(method, target, mediaType string, body []byte) {
	r.t.Helper()
	request, response := httptest.NewRequest(method, target, bytes.NewReader(body)), httptest.NewRecorder()
	request.Header.Set("Content-Type", mediaType)
	r.server.store.ServeHTTP(response, request)
	require.Equal(r.t, http.StatusCreated, response.Code, response.Body)
}
