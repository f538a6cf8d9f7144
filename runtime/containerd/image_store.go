package containerd

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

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

// manifestCache spares all reads but the list of names, which other tools may change at any time.
type manifestCache struct {
	mu       sync.Mutex
	byTarget map[digest.Digest]*manifest
}

// current returns a map that is never changed.
func (c *manifestCache) current() map[digest.Digest]*manifest {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byTarget
}

func (c *manifestCache) replace(byTarget map[digest.Digest]*manifest) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.byTarget = byTarget
}

// A storedImage is the records that lead to one configuration.
type storedImage struct {
	*manifest
	records []images.Image
}

// Images implements backend.ImageStore.
func (b *Backend) Images(ctx context.Context) ([]*backend.Image, error) {
	daemon, err := b.daemon()
	if err != nil {
		return nil, err
	}
	stored, err := b.storedImages(ctx, daemon)
	var listed []*backend.Image
	for _, id := range slices.Sorted(maps.Keys(stored)) {
		listed = append(listed, stored[id].describe())
	}
	return listed, err
}

// Image implements backend.ImageStore.
func (b *Backend) Image(ctx context.Context, name string) (*backend.Image, error) {
	daemon, err := b.daemon()
	if err != nil {
		return nil, err
	}
	stored, err := b.storedImages(ctx, daemon)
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
	daemon, err := b.daemon()
	if err != nil {
		return err
	}
	// The CRI plugin, where it is on, may be adding a name of its own meanwhile, so only a list without the image ends this.
	for {
		stored, err := b.storedImages(ctx, daemon)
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
			if err := daemon.ImageService().Delete(ctx, record.Name, options...); unlessAbsent(err) != nil {
				return failure("remove image "+record.Name, err)
			}
		}
	}
}

// storedImages returns, by ID, the images that can run here.
func (b *Backend) storedImages(ctx context.Context, daemon *connection) (map[string]*storedImage, error) {
	records, err := daemon.ImageService().List(ctx)
	if err != nil {
		return nil, failure("list images", err)
	}
	cached, live := b.manifests.current(), map[digest.Digest]*manifest{}
	stored := map[string]*storedImage{}
	for _, record := range records {
		target := record.Target.Digest
		found, tried := live[target]
		if !tried {
			if found = cached[target]; found == nil {
				found, err = readManifest(ctx, daemon.ContentStore(), record.Target)
				if daemonCode(err) == codes.Unavailable || err != nil && ctx.Err() != nil {
					return nil, failure("read image "+record.Name, err)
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
	b.manifests.replace(live)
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
func (b *Backend) manifestByID(ctx context.Context, daemon *connection, id string) (*manifest, error) {
	for _, cached := range b.manifests.current() {
		if cached != nil && cached.id == id {
			return cached, nil
		}
	}
	return b.findManifest(ctx, daemon, id)
}

func (b *Backend) findManifest(ctx context.Context, daemon *connection, id string) (*manifest, error) {
	stored, err := b.storedImages(ctx, daemon)
	if err != nil {
		return nil, err
	}
	image, err := findImage(stored, id)
	if err != nil {
		return nil, err
	}
	return image.manifest, nil
}

func findImage(stored map[string]*storedImage, name string) (*storedImage, error) {
	if image := stored[name]; image != nil {
		return image, nil
	}
	if wanted := parseName(name); wanted != nil {
		if image := findNamed(stored, wanted); image != nil {
			return image, nil
		}
	}
	var found *storedImage
	if prefix := strings.TrimPrefix(name, "sha256:"); prefix != "" {
		for id, image := range stored {
			if !strings.HasPrefix(id, "sha256:"+prefix) {
				continue
			}
			if found != nil {
				return nil, errclass.Invalid.Errorf("more than one image has an ID that starts with %s", prefix)
			}
			found = image
		}
	}
	if found == nil {
		return nil, errclass.NotFound.Errorf("image %s is not on this node", name)
	}
	return found, nil
}

// findNamed prefers a record of exactly that name. It then allows for names that were imported in a
// short form, and for a digest that is known only as the target of a tag.
func findNamed(stored map[string]*storedImage, wanted reference.Named) *storedImage {
	text := wanted.String()
	for _, image := range stored {
		if slices.ContainsFunc(image.records, func(record images.Image) bool { return record.Name == text }) {
			return image
		}
	}
	for _, image := range stored {
		for _, record := range image.records {
			name := parseName(record.Name)
			if name != nil && (name.String() == text || name.Name()+"@"+record.Target.Digest.String() == text) {
				return image
			}
		}
	}
	return nil
}

// parseName returns a full reference with either a tag or a digest, or nil for an ID or other text.
func parseName(name string) reference.Named {
	if strings.HasPrefix(name, "sha256:") {
		return nil
	}
	named, err := reference.ParseDockerRef(name)
	if err != nil {
		return nil
	}
	return named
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
