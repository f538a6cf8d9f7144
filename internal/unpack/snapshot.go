package unpack

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/containerd/errdefs"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host"
)

const (
	// labelParent is one of the labels that containerd's own unpack gives a snapshot (core/unpack/unpacker.go).
	labelParent = "containerd.io/snapshot/parent-chain-id"
	// undoTimeout bounds an undo that outlives its pull.
	undoTimeout = 30 * time.Second
)

func detach(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
}

// An active snapshot is a layer's until its commit.
type active struct {
	key string
	target
}

// hold reports whether the daemon has a layer's snapshot, which the pull's lease then keeps.
func (p *pull) hold(ctx context.Context, l *layer) (bool, error) {
	name := l.chainID.String()
	_, err := p.Snapshotter.Stat(ctx, name)
	if err == nil {
		if err := p.Lease(ctx, name); err != nil {
			return false, fmt.Errorf("lease snapshot %s: %w", name, err)
		}
		// The collector may have been quicker.
		_, err = p.Snapshotter.Stat(ctx, name)
	}
	if errdefs.IsNotFound(err) {
		return false, nil
	}
	return err == nil, err
}

// makeSnapshot unpacks a layer and commits it. It gives up the slot once the files are written.
func (p *pull) makeSnapshot(ctx context.Context, l *layer, slot *slot, again bool) error {
	snapshot, err := p.prepare(ctx, l)
	if errdefs.IsAlreadyExists(err) {
		// Another client of the daemon has made it. containerd 1.6 does not lease what it refuses to make again.
		return p.Lease(ctx, l.chainID.String())
	}
	if err != nil {
		return err
	}
	snapshot.again = again
	if err = p.fill(ctx, l, snapshot.target, slot); err == nil {
		err = p.commit(ctx, l, snapshot)
	}
	if err != nil {
		p.remove(ctx, snapshot.key)
		if errdefs.IsAlreadyExists(err) {
			err = p.Lease(ctx, l.chainID.String())
		}
	}
	if err != nil {
		return err
	}
	return p.label(ctx, l)
}

func (p *pull) prepare(ctx context.Context, l *layer) (active, error) {
	var parent string
	if l.parent != nil && l.parentCommitted() {
		parent = l.parent.chainID.String()
	}
	key := fmt.Sprintf(snapshots.UnpackKeyFormat, rand.Text(), l.chainID)
	mounts, err := p.Snapshotter.Prepare(ctx, key, parent, l.labels())
	if err != nil {
		return active{}, fmt.Errorf("prepare a snapshot: %w", err)
	}
	to, err := targetOf(mounts)
	if err != nil {
		p.remove(ctx, key)
		return active{}, err
	}
	to.lowest = l.parent == nil
	return active{key, to}, nil
}

// targetOf reads the mounts of an active snapshot: a bind mount if it has no parent, or else an overlay.
func targetOf(mounts []mount.Mount) (target, error) {
	if len(mounts) == 1 && mounts[0].Type == "bind" {
		return target{dir: mounts[0].Source}, nil
	}
	if len(mounts) == 1 && mounts[0].Type == "overlay" {
		upper, lowers := host.OverlayOption(mounts[0].Options, "upperdir"), host.OverlayOption(mounts[0].Options, "lowerdir")
		if upper != "" && lowers != "" {
			return target{dir: upper, lowers: strings.Split(lowers, ":")}, nil
		}
	}
	return target{}, fmt.Errorf("the overlayfs snapshotter gave mounts of an unknown form (set max-concurrent-unpacks to 0, so that containerd unpacks): %v", mounts)
}

// labels are those of containerd's own unpack, but for the ones that it copies from the manifest. overlayfs
// reads only the ID mappings among those, which an image must not choose.
func (l *layer) labels() snapshots.Opt {
	set := map[string]string{snapshots.LabelSnapshotRef: l.chainID.String(), snapshots.LabelSnapshotDiffID: l.diffID.String()}
	if l.parent != nil {
		set[labelParent] = l.parent.chainID.String()
	}
	return snapshots.WithLabels(set)
}

func (p *pull) commit(ctx context.Context, l *layer, snapshot active) error {
	if err := l.awaitParent(ctx); err != nil {
		return err
	}
	defer p.Meter.Begin(backend.StageCommit)()
	options := []snapshots.Opt{l.labels()}
	if snapshot.lacksLowers() {
		options = append(options, snapshots.WithParent(l.parent.chainID.String()))
	}
	if err := p.Snapshotter.Commit(ctx, l.chainID.String(), snapshot.key, options...); err != nil {
		return fmt.Errorf("commit its snapshot: %w", err)
	}
	return nil
}

// label records on the blob the diff ID that it was found to have.
func (p *pull) label(ctx context.Context, l *layer) error {
	info := content.Info{Digest: l.blob.Digest, Labels: map[string]string{labels.LabelUncompressed: l.diffID.String()}}
	if _, err := p.Content.Update(ctx, info, "labels."+labels.LabelUncompressed); err != nil {
		return fmt.Errorf("label its blob: %w", err)
	}
	_, err := p.Stored.Handle(ctx, l.blob)
	return err
}

// remove frees the disk sooner than the collector would, after the lease.
func (p *pull) remove(ctx context.Context, key string) {
	ctx, cancel := detach(ctx)
	defer cancel()
	_ = p.Snapshotter.Remove(ctx, key)
}
