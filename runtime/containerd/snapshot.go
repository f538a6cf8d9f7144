package containerd

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"

	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// snapshotReference starts a label, on a record, that keeps a snapshot from the garbage collector.
const snapshotReference = "containerd.io/gc.ref.snapshot."

type snapshotRequest struct {
	snapshotter, key string
	image            *manifest
	writable         bool
	options          []snapshots.Opt
}

// makeSnapshot makes a snapshot of an image. It unpacks an image that was imported, or that was
// pulled for another snapshotter.
func (b *Backend) makeSnapshot(ctx context.Context, request snapshotRequest) ([]mount.Mount, error) {
	snapshotter := b.api.SnapshotService(request.snapshotter)
	create := snapshotter.View
	if request.writable {
		create = snapshotter.Prepare
	}
	mounts, err := containerdapi.RetrySnapshot(func() ([]mount.Mount, error) {
		return create(ctx, request.key, request.image.chainID, request.options...)
	})
	if containerdapi.IsNotFound(err) {
		err = b.withLease(ctx, func(ctx context.Context) error {
			// The image may have come back under another manifest since we last looked.
			image, err := b.findManifest(ctx, request.image.id)
			if err != nil {
				return err
			}
			unpacker, err := b.syncingClient()
			if err != nil {
				return err
			}
			err = client.NewImage(unpacker, images.Image{Name: image.id, Target: image.target}).Unpack(ctx, request.snapshotter)
			if containerdapi.IsNotFound(err) && errclass.Mentions(err, "content digest") {
				return errclass.WrongState.Errorf("its compressed layers are not on this node, as after discard-unpacked-layers (pull the image again): %w", err)
			}
			return err
		})
		if err != nil {
			return nil, containerdapi.Failure(fmt.Sprintf("unpack image %s for snapshotter %s", request.image.id, request.snapshotter), err)
		}
		mounts, err = create(ctx, request.key, request.image.chainID, request.options...)
	}
	return mounts, containerdapi.Failure("make a snapshot of image "+request.image.id, err)
}

// readImage mounts an image while read runs. Nothing can change the files meanwhile, so a path that
// was resolved inside root stays there.
func (b *Backend) readImage(ctx context.Context, snapshotter string, image *manifest, read func(root string) error) error {
	scratch, err := b.scratchDir()
	if err != nil {
		return err
	}
	return b.withLease(ctx, func(ctx context.Context) error {
		key := "criserver-view-" + rand.Text()
		view := snapshotRequest{snapshotter: snapshotter, key: key, image: image}
		mounts, err := b.makeSnapshot(ctx, view)
		if err != nil {
			return err
		}
		// The collector would remove it too, but later.
		defer func() { _ = b.api.SnapshotService(snapshotter).Remove(ctx, key) }()
		root := filepath.Join(scratch, key)
		if err := os.Mkdir(root, 0o700); err != nil {
			return err
		}
		if needsMountManager(mounts) {
			defer b.deactivate(ctx, key)
		}
		if err = b.mountSnapshot(ctx, view, mounts, root); err == nil {
			err = read(root)
		}
		return errors.Join(err, unmount(root), os.Remove(root))
	})
}
