package containerd

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/platforms"
	"github.com/distribution/reference"
	"github.com/opencontainers/image-spec/identity"
	imagespec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// maxImageConfig bounds what is read of an image's configuration.
const maxImageConfig = 16 << 20

// A manifest is what an image record's target means on this platform. It never changes.
type manifest struct {
	target imagespec.Descriptor
	// id is the digest of the configuration, as in containerd's CRI plugin.
	id      string
	chainID string
	// layers are the chain IDs of all layers, lowest first.
	layers []string
	size   uint64
	config imagespec.ImageConfig
}

// Images implements backend.ImageStore.
func (b *Backend) Images(ctx context.Context) ([]*backend.Image, error) {
	if err := b.imageWatch.Relist(ctx); err != nil {
		return nil, err
	}
	var listed []*backend.Image
	for _, image := range b.images.all() {
		listed = append(listed, image.describe())
	}
	return listed, nil
}

// Image implements backend.ImageStore.
func (b *Backend) Image(ctx context.Context, name string) (*backend.Image, error) {
	image, err := b.findImage(ctx, name)
	if err != nil {
		return nil, err
	}
	return image.describe(), nil
}

// LayerUsage implements backend.ImageStore.
func (b *Backend) LayerUsage(ctx context.Context, chainID string) (backend.LayerUsage, error) {
	return b.api.LayerUsage(ctx, b.snapshotterOf(""), chainID)
}

// RemoveImage implements backend.ImageStore.
func (b *Backend) RemoveImage(ctx context.Context, id string) error {
	// Where containerd's CRI plugin is on, it may add a name of its own meanwhile. So repeat until a list lacks the image.
	for {
		if err := b.imageWatch.Relist(ctx); err != nil {
			return err
		}
		image := b.images.image(id)
		if image == nil {
			return nil
		}
		records := image.records
		for i, record := range records {
			options := []images.DeleteOpt{images.DeleteTarget(&record.Target)}
			if i == len(records)-1 {
				// kubelet counts the space as free when this returns.
				options = append(options, images.SynchronousDelete())
			}
			if err := b.api.ImageService().Delete(ctx, record.Name, options...); containerdapi.IgnoreNotFound(err) != nil {
				return containerdapi.Failure("remove image "+record.Name, err)
			}
		}
	}
}

func readManifest(ctx context.Context, store content.Provider, target imagespec.Descriptor) (*manifest, error) {
	chosen, err := images.Manifest(ctx, store, target, platforms.Default())
	if err != nil {
		return nil, err
	}
	if chosen.Config.Size > maxImageConfig {
		return nil, errclass.Invalid.Errorf("the image's configuration has %d bytes, and the limit is %d", chosen.Config.Size, maxImageConfig)
	}
	encoded, err := content.ReadBlob(ctx, store, chosen.Config)
	if err != nil {
		return nil, err
	}
	var image imagespec.Image
	if err := json.Unmarshal(encoded, &image); err != nil {
		return nil, fmt.Errorf("read the image's configuration: %w", err)
	}
	size := target.Size + chosen.Config.Size
	for _, layer := range chosen.Layers {
		size += max(layer.Size, 0)
	}
	return &manifest{
		target:  target,
		id:      chosen.Config.Digest.String(),
		chainID: identity.ChainID(image.RootFS.DiffIDs).String(),
		layers:  backend.ChainIDs(image.RootFS.DiffIDs),
		size:    uint64(max(size, 1)),
		config:  image.Config,
	}, nil
}

// manifestByID asks the daemon only about an image that was not there at the last look.
func (b *Backend) manifestByID(ctx context.Context, id string) (*manifest, error) {
	if image := b.images.image(id); image != nil {
		return image.manifest, nil
	}
	return b.findManifest(ctx, id)
}

func (b *Backend) findManifest(ctx context.Context, id string) (*manifest, error) {
	image, err := b.findImage(ctx, id)
	if err != nil {
		return nil, err
	}
	return image.manifest, nil
}

func (s *storedImage) describe() *backend.Image {
	var tags, digests []string
	var pinned bool
	tagDigests := map[string]string{}
	for _, record := range s.records {
		pinned = pinned || record.pinned()
		switch name := record.reference.(type) {
		case reference.Canonical:
			digests = append(digests, name.String())
		case reference.NamedTagged:
			tags = append(tags, name.String())
			tagDigests[name.String()] = name.Name() + "@" + record.Target.Digest.String()
		}
	}
	slices.Sort(tags)
	slices.Sort(digests)
	return &backend.Image{
		ID: s.id, RepoTags: slices.Compact(tags), RepoDigests: slices.Compact(digests), TagDigests: tagDigests,
		Size: s.size, Layers: s.layers, Config: s.config, Pinned: pinned,
	}
}
