package containerd

import (
	"context"
	"encoding/json"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/moby/sys/userns"
	imagespec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/unpack"
)

// unpackMode says who unpacks layers for a snapshotter with some capabilities.
func (b *Backend) unpackMode(snapshotter string, capabilities []string) backend.UnpackMode {
	switch {
	// In a user namespace no one can make the device that marks a deleted file.
	case snapshotter != defaultSnapshotter, b.options.Pulls.Unpacks == 0, userns.RunningInUserNS():
		return backend.UnpackByDaemon
	case slices.Contains(capabilities, snapshots.RebaseCap):
		return backend.UnpackSideBySide
	}
	return backend.UnpackInOrder
}

// A streamingHandler unpacks a manifest's layers before containerd's unpacker hears of them. That then finds every
// snapshot made, and only records the image. An image that we leave alone it unpacks in its own way.
type streamingHandler struct {
	images.Handler
	backend   *Backend
	reference string
	resolver  *watchedResolver
	rebase    bool
}

func (h streamingHandler) Handle(ctx context.Context, parent imagespec.Descriptor) ([]imagespec.Descriptor, error) {
	children, err := h.Handler.Handle(ctx, parent)
	if err != nil || !images.IsManifestType(parent.MediaType) || len(children) < 2 {
		return children, err
	}
	config, layers := children[0], children[1:]
	if !images.IsConfigType(config.MediaType) || config.Size > maxImageConfig {
		return children, nil
	}
	if _, err := h.Handler.Handle(ctx, config); err != nil {
		return nil, err
	}
	store := h.backend.api.ContentStore()
	encoded, err := content.ReadBlob(ctx, store, config)
	if err != nil {
		return nil, err
	}
	var image imagespec.Image
	if json.Unmarshal(encoded, &image) == nil && image.RootFS.Type == "layers" && unpack.Supports(ctx, layers, image.RootFS.DiffIDs) {
		err = h.unpack(ctx, layers, image.RootFS)
	}
	return children, err
}

func (h streamingHandler) unpack(ctx context.Context, layers []imagespec.Descriptor, root imagespec.RootFS) error {
	api := h.backend.api
	fetcher, err := h.resolver.Fetcher(ctx, h.reference)
	if err != nil {
		return err
	}
	labelSource, err := docker.AppendDistributionSourceLabel(api.ContentStore(), h.reference)
	if err != nil {
		return err
	}
	return h.backend.unpacker.Unpack(ctx, unpack.Request{
		Layers: layers, DiffIDs: root.DiffIDs, Fetcher: fetcher, Content: api.ContentStore(),
		Snapshotter: api.SnapshotService(defaultSnapshotter), Rebase: h.rebase,
		Lease: h.leaseSnapshot, Stored: labelSource, Meter: h.resolver.meter,
	})
}

func (h streamingHandler) leaseSnapshot(ctx context.Context, name string) error {
	id, _ := leases.FromContext(ctx)
	return h.backend.api.LeasesService().AddResource(ctx, leases.Lease{ID: id}, leases.Resource{Type: "snapshots/" + defaultSnapshotter, ID: name})
}
