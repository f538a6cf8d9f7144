package docker

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/api/services/containers/v1"
	"github.com/containerd/containerd/api/services/leases/v1"
	"github.com/moby/sys/mountinfo"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/state"
)

const (
	// layerWindow is how soon after our request dockerd is taken to begin its layer.
	layerWindow = 30 * time.Second
	sweepRetry  = 5 * time.Second
	// initSnapshot ends the key of the snapshot that dockerd fills first, on a temporary mount.
	initSnapshot = "-init-key"
)

// sweepCreates frees the layers of the creates that an earlier dockerd died in. It ends once each is settled.
func (d *daemon) sweepCreates(ctx context.Context, unanswered []time.Time) {
	started := d.startTime()
	for {
		unanswered = slices.DeleteFunc(unanswered, func(began time.Time) bool {
			// A dockerd that lives on finishes the create, unless it is about to die.
			settled := time.Since(began).Abs() > layerWindow
			if began.Before(started) {
				err := d.freeAbandonedLayers(ctx, began, min(layerWindow, started.Sub(began)))
				if settled = err == nil; !settled {
					logrus.WithError(err).Debug("Will look again for a layer that Docker abandoned")
				}
			}
			if settled {
				d.creates.settle(began)
			}
			return settled
		})
		if len(unanswered) == 0 {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(sweepRetry):
		}
	}
}

// startTime goes by a directory that dockerd makes anew at each start. It is early, or zero, where that cannot tell.
func (d *daemon) startTime() time.Time {
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, d.tempDir(), 0, unix.STATX_BTIME, &stat)
	if err != nil || stat.Mask&unix.STATX_BTIME == 0 {
		return time.Time{}
	}
	return time.Unix(stat.Btime.Sec, int64(stat.Btime.Nsec))
}

// freeAbandonedLayers goes by leases: dockerd takes one, named by the container's ID, before any snapshot.
func (d *daemon) freeAbandonedLayers(ctx context.Context, began time.Time, window time.Duration) error {
	listing := d.underlay.scope(ctx)
	held, err := leases.NewLeasesClient(d.underlay.conn).List(listing, &leases.ListRequest{})
	if err != nil {
		return err
	}
	for _, lease := range held.GetLeases() {
		id, delay := lease.GetID(), lease.GetCreatedAt().AsTime().Sub(began)
		if !state.IsKey(id) || delay < 0 || delay >= window {
			continue
		}
		abandoned, err := d.isAbandoned(ctx, id)
		if err == nil && abandoned {
			logrus.WithField("layer", id).Info("Freeing the layer of a create that Docker's end cut short")
			if err = d.unmountInitSnapshot(ctx, id); err == nil {
				err = d.freeFiles(ctx, id)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// isAbandoned is strict, since a second dockerd may share the containerd: the layer must have no
// container, and hold no file.
func (d *daemon) isAbandoned(ctx context.Context, id string) (bool, error) {
	if d.hasSaved(id) {
		return false, nil
	}
	asking := d.underlay.scope(ctx)
	held, err := leases.NewLeasesClient(d.underlay.conn).ListResources(asking, &leases.ListResourcesRequest{ID: id})
	if err != nil {
		return false, unlessAbsent(err)
	}
	// A live container's image volume has such a lease too, but no init snapshot.
	if len(held.GetResources()) > 0 && !slices.ContainsFunc(held.GetResources(), func(resource *leases.Resource) bool {
		return resource.GetType() == "snapshots/"+d.info.Driver && strings.HasPrefix(resource.GetID(), id+"-init")
	}) {
		return false, nil
	}
	if _, err := containers.NewContainersClient(d.underlay.conn).Get(asking, &containers.GetContainerRequest{ID: id}); !absent(err) {
		return false, err
	}
	dir, err := d.underlay.upperDir(ctx, d.info.Driver, id)
	if absent(err) {
		return true, nil
	}
	return dir != "" && holdsNoFile(dir), err
}

func holdsNoFile(dir string) bool {
	return filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			return fs.ErrExist
		}
		return err
	}) == nil
}

func (d *daemon) unmountInitSnapshot(ctx context.Context, id string) error {
	dir, err := d.underlay.upperDir(ctx, d.info.Driver, id+initSnapshot)
	if dir == "" {
		return unlessAbsent(err)
	}
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("overlay"))
	for _, mount := range mounts {
		if upperDirOption(strings.Split(mount.VFSOptions, ",")) == dir {
			err = errors.Join(err, unix.Unmount(mount.Mountpoint, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW))
			_ = os.Remove(mount.Mountpoint)
		}
	}
	return err
}
