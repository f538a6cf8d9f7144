package containerd

import (
	"context"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/pkg/snapshotters"
	imagespec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/semaphore"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/unpack"
)

// pullOptions say how containerd's client is to fetch and unpack an image.
func (b *Backend) pullOptions(reference string, pull backend.Pull, resolver *watchedResolver) ([]client.RemoteOpt, error) {
	current, err := b.connected()
	if err != nil {
		return nil, err
	}
	snapshotter, mode := b.snapshotterOf(pull.Handler), current.handlers[pull.Handler].Unpack
	unpacking := []client.UnpackOpt{client.WithUnpackDuplicationSuppressor(&b.daemonUnpacks)}
	// The daemon's parallel unpack loses what an overlayfs layer inherits from those below it: see internal/unpack.
	if parallel := b.options.Pulls.Unpacks; snapshotter != defaultSnapshotter && parallel > 1 {
		unpacking = append(unpacking, client.WithUnpackLimiter(semaphore.NewWeighted(int64(parallel))))
	}
	wrap := func(handler images.Handler) images.Handler {
		handler = fetchHandler{handler, b.api.ContentStore(), resolver.meter}
		switch {
		case mode != backend.UnpackByDaemon:
			return streamingHandler{handler, b, reference, resolver, mode == backend.UnpackSideBySide}
		case snapshotter != defaultSnapshotter:
			// With these labels, a snapshotter that pulls lazily finds a layer itself, and says that it exists.
			return snapshotters.AppendInfoHandlerWrapper(reference)(handler)
		}
		return handler
	}
	return append(b.layerOptions(pull.DiscardLayers),
		client.WithResolver(resolver), client.WithImageHandlerWrapper(wrap),
		client.WithPullUnpack, client.WithPullSnapshotter(snapshotter), client.WithUnpackOpts(unpacking)), nil
}

// A fetchHandler tells the meter how large a manifest's layers are, and drops a blob whose download has failed.
type fetchHandler struct {
	images.Handler
	store content.Store
	meter backend.PullMeter
}

func (h fetchHandler) Handle(ctx context.Context, parent imagespec.Descriptor) ([]imagespec.Descriptor, error) {
	children, err := h.Handler.Handle(ctx, parent)
	unpack.DropIfFailed(ctx, h.store, parent, err)
	for _, child := range children {
		if images.IsLayerType(child.MediaType) {
			h.meter.Expect(child.Size)
		}
	}
	return children, err
}

// layerOptions decide what becomes of the compressed layers.
//
// kubelet pulls for the default handler, and a handler with another snapshotter unpacks the layers again
// at its first container, when there is no login to fetch them with. So on such a node they always stay, and
// a pull also fetches those that were dropped earlier.
func (b *Backend) layerOptions(discard bool) []client.RemoteOpt {
	switch {
	case b.severalSnapshotters():
		return []client.RemoteOpt{client.WithUnpackOpts([]client.UnpackOpt{client.WithUnpackFetchAllContent()})}
	case discard:
		// With no reference from the manifest, the collector takes them when the pull's lease ends.
		return []client.RemoteOpt{client.WithChildLabelMap(images.ChildGCLabelsFilterLayers)}
	}
	return nil
}

func (b *Backend) severalSnapshotters() bool {
	for _, entry := range b.handlers.Load().Entries {
		if b.withDefaults(entry.Runtime).Snapshotter != b.snapshotterOf("") {
			return true
		}
	}
	return false
}
