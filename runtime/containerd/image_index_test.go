package containerd

import (
	"bytes"
	"context"
	"encoding/json"
	"testing"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/errdefs"
	"github.com/containerd/platforms"
	"github.com/opencontainers/go-digest"
	imagespec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// indexBlobs is a content store.
type indexBlobs map[digest.Digest][]byte

type indexBlob struct{ *bytes.Reader }

func (indexBlob) Close() error { return nil }

func (b indexBlobs) ReaderAt(_ context.Context, blob imagespec.Descriptor) (content.ReaderAt, error) {
	if b[blob.Digest] == nil {
		return nil, errdefs.ErrNotFound
	}
	return indexBlob{bytes.NewReader(b[blob.Digest])}, nil
}

func (b indexBlobs) add(mediaType string, blob []byte) imagespec.Descriptor {
	b[digest.FromBytes(blob)] = blob
	return imagespec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(blob), Size: int64(len(blob))}
}

func (b indexBlobs) addImage(t *testing.T, layer string) (target imagespec.Descriptor, id string) {
	encoded, err := json.Marshal(imagespec.Image{Platform: platforms.DefaultSpec(), RootFS: imagespec.RootFS{DiffIDs: []digest.Digest{digest.FromString(layer)}}})
	require.NoError(t, err)
	config := b.add(imagespec.MediaTypeImageConfig, encoded)
	encoded, err = json.Marshal(imagespec.Manifest{Config: config})
	require.NoError(t, err)
	return b.add(imagespec.MediaTypeImageManifest, encoded), config.Digest.String()
}

func TestIndexFollowsAName(t *testing.T) {
	const name = "docker.io/library/web:1"
	blobs := indexBlobs{}
	index := newImageIndex(blobs)
	first, firstID := blobs.addImage(t, "first")
	second, secondID := blobs.addImage(t, "second")
	put := func(record images.Image) *backend.Image {
		require.NoError(t, index.Put(t.Context(), record))
		found, err := index.find(name)
		require.NoError(t, err)
		return found.describe()
	}
	assert.Equal(t, firstID, put(images.Image{Name: name, Target: first}).ID)
	assert.True(t, put(images.Image{Name: name, Target: first, Labels: map[string]string{backend.LabelPinned: backend.Pinned}}).Pinned)

	moved := put(images.Image{Name: name, Target: second})
	assert.Equal(t, secondID, moved.ID)
	assert.Equal(t, []string{digest.FromString("second").String()}, moved.Layers)
	for _, former := range []string{firstID, "docker.io/library/web@" + first.Digest.String()} {
		_, err := index.find(former)
		require.ErrorIs(t, err, errclass.NotFound, former)
	}
	index.Delete(name)
	assert.Equal(t, newImageIndex(blobs), index, "nothing is left")
}

func TestIndexReadsAnIncompleteImageAgain(t *testing.T) {
	blobs := indexBlobs{}
	index := newImageIndex(blobs)
	target, id := blobs.addImage(t, "layer")
	record := images.Image{Name: "docker.io/library/web:1", Target: target}
	delete(blobs, digest.Digest(id))
	require.NoError(t, index.Put(t.Context(), record))
	require.NoError(t, index.Put(t.Context(), images.Image{Name: "docker.io/library/web:2", Target: target}))
	_, err := index.find(record.Name)
	require.ErrorIs(t, err, errclass.NotFound)
	assert.Empty(t, index.all())

	blobs.addImage(t, "layer")
	require.NoError(t, index.Put(t.Context(), record))
	require.NotNil(t, index.image(id))
	assert.Equal(t, []string{record.Name, "docker.io/library/web:2"}, index.image(id).describe().RepoTags)
}
