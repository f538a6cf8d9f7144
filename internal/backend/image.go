package backend

import (
	"context"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// ImageStore keeps images in a daemon. A name is an image ID (sha256:…), a unique prefix of its hex
// digits, or a fully qualified reference with a tag or a digest. Images that other tools add are seen at once.
type ImageStore interface {
	// Pull fetches and unpacks an image. A name that was pinned stays so.
	Pull(ctx context.Context, pull Pull) (*Image, error)
	// HeldUpPulls reports whether the daemon may have made a pull wait its turn since then, which its
	// Progress could not tell. Where a daemon does the download, this waits while that is frozen.
	HeldUpPulls(ctx context.Context, since time.Time) (bool, error)
	// Image finds an image, or returns NotFound.
	Image(ctx context.Context, name string) (*Image, error)
	// Images lists every image once.
	Images(ctx context.Context) ([]*Image, error)
	// LayerUsage says what one of an image's Layers takes on the filesystem of Facts.ImageDir. It reads what the
	// daemon recorded, and scans no files. The error is NotFound if the layer is not unpacked there, and
	// Unsupported if the daemon cannot tell.
	LayerUsage(ctx context.Context, chainID string) (LayerUsage, error)
	// RemoveImage removes an image with all its names, and is idempotent. Containers that use it keep running.
	RemoveImage(ctx context.Context, id string) error
	// OtherUsers names the containers, running or not, that use an image and that this server did not make.
	OtherUsers(ctx context.Context, image *Image) ([]string, error)
}

// An image is pinned if one of its records in containerd has this label, as for containerd's CRI plugin.
// A label in the image's configuration does not count: any pod could then fill the disk for good.
const (
	LabelPinned = "io.cri-containerd.pinned"
	Pinned      = "pinned"
)

// Image is an image in a daemon.
type Image struct {
	// ID is opaque, and the same in every answer.
	ID string
	// RepoTags and RepoDigests are fully qualified, sorted and free of repeats.
	RepoTags    []string
	RepoDigests []string
	// TagDigests has, for each tag of which it is known, the entry of RepoDigests that it stands for.
	// An image that was imported may lack that entry.
	TagDigests map[string]string
	// Size is above zero.
	Size uint64
	// Layers are chain IDs, lowest first. Images that have one in common share that layer on disk.
	Layers []string
	Config ocispec.ImageConfig
	// Pinned reports whether a record has LabelPinned.
	Pinned bool
}

// Pull is one download.
type Pull struct {
	// Reference is fully qualified, with a tag or a digest.
	Reference string
	// Login gives the login for the reference's registry, or for an endpoint that is configured for it. It must
	// be asked about no other host, and by one goroutine. It may be nil.
	Login func(ctx context.Context, host string) (Credentials, error)
	// HostsDirs and DiscardLayers are for a backend that does the download itself. HostsDirs name the registry's
	// endpoints, in containerd's hosts.toml layout. DiscardLayers lets compressed layers go once they are unpacked.
	HostsDirs     []string
	DiscardLayers bool
	// Handler is a known runtime handler, whose snapshotter gets the layers.
	Handler string
	// Progress is called whenever the pull advances. waiting says whether it now depends on the
	// registry. Only then does silence count as a stall: unpacking may be quiet for long.
	Progress func(waiting bool)
	// Meter is told of bytes and stages.
	Meter PullMeter
}

// WithDefaults returns the pull with a Progress and a Meter, either of which may have been nil.
func (p Pull) WithDefaults() Pull {
	if p.Progress == nil {
		p.Progress = func(bool) {}
	}
	if p.Meter == nil {
		p.Meter = NoMeter{}
	}
	return p
}

// LoginFor calls Login, if there is one.
func (p Pull) LoginFor(ctx context.Context, host string) (Credentials, error) {
	if p.Login == nil {
		return Credentials{}, nil
	}
	return p.Login(ctx, host)
}

// EndpointsError says what each of a registry's endpoints answered to a pull that none served.
type EndpointsError string

func (e EndpointsError) Error() string { return string(e) }

// Credentials are a registry login. The zero value is anonymous.
type Credentials struct {
	Username      string
	Password      string
	IdentityToken string
	RegistryToken string
}

// String keeps credentials out of logs.
func (Credentials) String() string { return "(credentials)" }

// GoString keeps credentials out of logs.
func (c Credentials) GoString() string { return c.String() }
