package containerd

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/platforms"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
	imagespec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"
	"google.golang.org/grpc/codes"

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
	size    uint64
	config  imagespec.ImageConfig
}

// manifestsByTarget has nil for a target that cannot run here.
type manifestsByTarget map[digest.Digest]*manifest

// A storedImage is the records that lead to one configuration.
type storedImage struct {
	*manifest
	records []images.Image
}

// Images implements backend.ImageStore.
func (b *Backend) Images(ctx context.Context) ([]*backend.Image, error) {
	stored, err := b.storedImages(ctx)
	var listed []*backend.Image
	for _, id := range slices.Sorted(maps.Keys(stored)) {
		listed = append(listed, stored[id].describe())
	}
	return listed, err
}

// Image implements backend.ImageStore.
func (b *Backend) Image(ctx context.Context, name string) (*backend.Image, error) {
	stored, err := b.storedImages(ctx)
	if err != nil {
		return nil, err
	}
	image, err := findImage(stored, name)
	if err != nil {
		return nil, err
	}
	return image.describe(), nil
}

// RemoveImage implements backend.ImageStore.
func (b *Backend) RemoveImage(ctx context.Context, id string) error {
	// Where containerd's CRI plugin is on, it may add a name of its own meanwhile. So repeat until a list lacks the image.
	for {
		stored, err := b.storedImages(ctx)
		if err != nil || stored[id] == nil {
			return err
		}
		records := stored[id].records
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

// storedImages returns, by ID, the images that can run here.
func (b *Backend) storedImages(ctx context.Context) (map[string]*storedImage, error) {
	records, err := b.api.ImageService().List(ctx)
	if err != nil {
		return nil, containerdapi.Failure("list images", err)
	}
	cached, live := *b.manifests.Load(), manifestsByTarget{}
	stored := map[string]*storedImage{}
	for _, record := range records {
		target := record.Target.Digest
		found, tried := live[target]
		if !tried {
			if found = cached[target]; found == nil {
				found, err = readManifest(ctx, b.api.ContentStore(), record.Target)
				if containerdapi.Code(err) == codes.Unavailable || err != nil && ctx.Err() != nil {
					return nil, containerdapi.Failure("read image "+record.Name, err)
				}
				if err != nil {
					logrus.WithError(err).WithField("image", record.Name).Debug("Skipping an image that is incomplete or for another platform")
				}
			}
			live[target] = found
		}
		if found == nil {
			continue
		}
		if stored[found.id] == nil {
			stored[found.id] = &storedImage{manifest: found}
		}
		stored[found.id].records = append(stored[found.id].records, record)
	}
	b.manifests.Store(&live)
	return stored, nil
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
		size:    uint64(max(size, 1)),
		config:  image.Config,
	}, nil
}

// manifestByID asks the daemon only about an image that was not there at the last look.
func (b *Backend) manifestByID(ctx context.Context, id string) (*manifest, error) {
	for _, cached := range *b.manifests.Load() {
		if cached != nil && cached.id == id {
			return cached, nil
		}
	}
	return b.findManifest(ctx, id)
}

func (b *Backend) findManifest(ctx context.Context, id string) (*manifest, error) {
	stored, err := b.storedImages(ctx)
	if err != nil {
		return nil, err
	}
	image, err := findImage(stored, id)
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
		pinned = pinned || record.Labels[backend.LabelPinned] == backend.Pinned
		switch name := parseName(record.Name).(type) {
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
		Size: s.size, Config: s.config, Pinned: pinned,
	}
}
