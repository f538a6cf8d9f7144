package containerd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/opencontainers/selinux/go-selinux/label"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// snapshotBackReference starts a label that keeps an activation from the garbage collector while a snapshot exists.
const snapshotBackReference = "containerd.io/gc.bref.snapshot."

// mountSnapshot mounts an image's snapshot on target. A container's root is not mounted here: the daemon
// activates that as it creates the task, and the shim mounts it.
func (b *Backend) mountSnapshot(ctx context.Context, snapshot snapshotRequest, mounts []mount.Mount, target string) (err error) {
	if needsMountManager(mounts) {
		if mounts, err = b.activate(ctx, snapshot, mounts); err != nil {
			return containerdapi.Failure("mount the layers of image "+snapshot.image.id, err)
		}
	}
	if err := mount.All(mounts, target); err != nil {
		return fmt.Errorf("mount image %s: %w", snapshot.image.id, err)
	}
	return nil
}

// needsMountManager is false for the usual snapshotters, which spares them the requests. erofs gives a mount for
// each layer, and then an overlay whose options are templates for the mount points of those.
func needsMountManager(mounts []mount.Mount) bool {
	return slices.ContainsFunc(mounts, func(m mount.Mount) bool { return m.Type != "overlay" && m.Type != "bind" })
}

// activate has the daemon's mount manager mount a snapshot's layers, and returns the mounts that are left to us.
// The activation is named after the snapshot's key.
func (b *Backend) activate(ctx context.Context, snapshot snapshotRequest, mounts []mount.Mount) ([]mount.Mount, error) {
	activation, err := b.api.MountManager().Activate(ctx, snapshot.key, mounts,
		mount.WithLabels(map[string]string{snapshotBackReference + snapshot.snapshotter: snapshot.key}))
	switch {
	case containerdapi.Code(err) == codes.Unimplemented:
		// The kernel can take these mounts as they are, or the daemon is older than 2.2 and has no manager.
		return mounts, nil
	case err != nil:
		return nil, err
	case len(activation.System) == 0 && len(activation.Active) > 0:
		// The manager has made every mount, as for an image of one layer.
		top := activation.Active[len(activation.Active)-1]
		return []mount.Mount{{Type: "bind", Source: top.MountPoint, Options: []string{"rbind", "ro"}}}, nil
	}
	return activation.System, nil
}

// deactivate unmounts the layers that activate mounted, if any. The garbage collector would too, once the snapshot is gone.
func (b *Backend) deactivate(ctx context.Context, key string) {
	ctx, cancel := detach(ctx)
	defer cancel()
	_ = b.api.MountManager().Deactivate(ctx, key)
}

func unmount(target string) error {
	if err := mount.UnmountAll(target, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); err != nil {
		return fmt.Errorf("unmount %s: %w", target, err)
	}
	return nil
}

// unmountChildren unmounts whatever is mounted on the entries of dir.
func unmountChildren(dir string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		err = errors.Join(err, unmount(filepath.Join(dir, entry.Name())))
	}
	return err
}

func withMountLabel(mounts []mount.Mount, mountLabel string) []mount.Mount {
	mounts = slices.Clone(mounts)
	if option := label.FormatMountLabel("", mountLabel); option != "" {
		for i := range mounts {
			mounts[i].Options = append(slices.Clip(mounts[i].Options), option)
		}
	}
	return mounts
}

// layerDir is the directory that takes a container's writes, where the snapshotter has one.
func layerDir(mounts []mount.Mount) string {
	switch {
	case len(mounts) == 1 && mounts[0].Type == "bind":
		return mounts[0].Source
	case len(mounts) > 0 && strings.HasPrefix(mounts[0].Type, "mkfs/"):
		// The writes go to a filesystem in a sparse file, as with the default_size of erofs.
		return filepath.Dir(mounts[0].Source)
	}
	return overlayDir(mounts, "upperdir")
}

// overlayDir returns the directory that an option of the last mount names, if that mount is an overlay. It is ""
// where the option is a template, whose value only the mount manager knows.
func overlayDir(mounts []mount.Mount, option string) string {
	if len(mounts) == 0 {
		return ""
	}
	top := mounts[len(mounts)-1]
	// The mount manager's steps come before the type, as in format/mkdir/overlay.
	isOverlay := top.Type == "overlay" || strings.HasSuffix(top.Type, "/overlay")
	if dir := host.OverlayOption(top.Options, option); isOverlay && filepath.IsAbs(dir) {
		return dir
	}
	return ""
}
