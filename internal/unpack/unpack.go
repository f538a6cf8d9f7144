// Package unpack writes an image's layers into containerd's overlayfs snapshots while they are downloaded.
//
// containerd's API can unpack only a blob that it has whole. So each layer here is one pipeline: its bytes go to the
// content store, which verifies their digest, and at the same time through the inflater into the directory of a new
// snapshot. That is committed once both digests match and the files are on the disk. All is made under the caller's
// lease, so the collector frees what a killed pull leaves.
//
// Layers are unpacked side by side where the daemon can give a snapshot its parent at the commit, which it calls a
// rebase. A layer that turns out to depend on those below it is stored, and unpacked again in its turn.
package unpack

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
	imagespec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// An Unpacker is what all pulls of one daemon share.
type Unpacker struct {
	slots slots
	// locks have a key for each chain ID that is being unpacked, and each blob that is being downloaded.
	locks Locks
}

// New returns an Unpacker that works on so many layers at once, or on one for each pull if that is more.
func New(parallel int) *Unpacker {
	return &Unpacker{slots: slots{limit: parallel}}
}

// A Request is one image to unpack.
type Request struct {
	// Layers and DiffIDs must be such that Supports is true.
	Layers  []imagespec.Descriptor
	DiffIDs []digest.Digest
	Fetcher remotes.Fetcher
	Content content.Store
	// Snapshotter is the daemon's overlayfs. Rebase is its capability of that name.
	Snapshotter snapshots.Snapshotter
	Rebase      bool
	// Lease adds a snapshot to the pull's lease.
	Lease func(ctx context.Context, snapshot string) error
	// Stored is called for each layer that was unpacked, so that its blob can be labelled.
	Stored images.Handler
	Meter  backend.PullMeter
}

// Supports reports whether the layers are well-formed tars: plain, or in gzip or zstd. The daemon may have a
// stream processor for any other, and has its own words for what is malformed.
func Supports(ctx context.Context, layers []imagespec.Descriptor, diffIDs []digest.Digest) bool {
	if len(layers) != len(diffIDs) {
		return false
	}
	for i, layer := range layers {
		compression, err := images.DiffCompression(ctx, layer.MediaType)
		if err != nil || compression == "" && layer.MediaType != imagespec.MediaTypeImageLayer {
			return false
		}
		if layer.Digest.Validate() != nil || diffIDs[i].Validate() != nil || diffIDs[i].Algorithm() != digest.Canonical {
			return false
		}
	}
	return true
}

// A pull is a Request that is under way.
type pull struct {
	*Unpacker
	Request
	share share
}

// A layer is one place in an image's chain.
type layer struct {
	blob            imagespec.Descriptor
	diffID, chainID digest.Digest
	// parent is nil for the lowest layer.
	parent *layer
	// committed is closed once the snapshot exists.
	committed chan struct{}
}

// Unpack makes the snapshots that the image lacks. ctx must have a lease. When it returns, nothing is still being written.
func (u *Unpacker) Unpack(ctx context.Context, request Request) error {
	p := &pull{Unpacker: u, Request: request}
	missing, err := p.missingLayers(ctx)
	if err != nil {
		return err
	}
	group, running := errgroup.WithContext(ctx)
	for _, l := range missing {
		// Lower layers get their slots first.
		slot := u.slots.newSlot(&p.share)
		if slot.acquire(running) != nil {
			break
		}
		group.Go(func() error { return p.run(running, l, slot) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return ctx.Err()
}

// missingLayers returns those above the highest snapshot that the daemon has.
func (p *pull) missingLayers(ctx context.Context) ([]*layer, error) {
	layers := make([]*layer, len(p.Layers))
	var parent *layer
	for i, chainID := range identity.ChainIDs(slices.Clone(p.DiffIDs)) {
		layers[i] = &layer{blob: p.Layers[i], diffID: p.DiffIDs[i], chainID: chainID, parent: parent, committed: make(chan struct{})}
		parent = layers[i]
	}
	for i, l := range slices.Backward(layers) {
		found, err := p.hold(ctx, l)
		if err != nil {
			return nil, err
		}
		if found {
			close(l.committed)
			return layers[i+1:], nil
		}
	}
	return layers, nil
}

func (p *pull) run(ctx context.Context, l *layer, slot *slot) (err error) {
	defer slot.release()
	defer errclass.Recover(&err)
	if err := p.ensure(ctx, l, slot); err != nil {
		return fmt.Errorf("layer %s: %w", l.blob.Digest, err)
	}
	close(l.committed)
	return nil
}

// ensure makes a layer's snapshot, unless another pull does. If that pull fails, this one takes over with its own login.
//
// The holder of a chain ID's lock waits only for lower layers, and no one waits for those with a slot. So there is no deadlock.
func (p *pull) ensure(ctx context.Context, l *layer, slot *slot) error {
	key := "chain " + l.chainID.String()
	if !p.locks.tryLock(key) {
		slot.release()
		if err := p.locks.Lock(ctx, key); err != nil {
			return err
		}
	}
	defer p.locks.Unlock(key)
	if found, err := p.hold(ctx, l); found || err != nil {
		return err
	}
	if err := slot.acquire(ctx); err != nil {
		return err
	}
	if p.Rebase || l.parentCommitted() {
		if err := p.makeSnapshot(ctx, l, slot, false); !errors.Is(err, errAgain) {
			return err
		}
	} else if err := p.download(ctx, l.blob, nil); err != nil {
		return err
	}
	slot.release()
	if err := l.awaitParent(ctx); err != nil {
		return err
	}
	if err := slot.acquire(ctx); err != nil {
		return err
	}
	return p.makeSnapshot(ctx, l, slot, true)
}

func (l *layer) parentCommitted() bool {
	if l.parent == nil {
		return true
	}
	select {
	case <-l.parent.committed:
		return true
	default:
		return false
	}
}

func (l *layer) awaitParent(ctx context.Context) error {
	if l.parent == nil {
		return nil
	}
	select {
	case <-l.parent.committed:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
