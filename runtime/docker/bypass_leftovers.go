package docker

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/host/containerdapi"
	"github.com/criserver/criserver/internal/state"
)

// clearLeftovers frees what outlives a container that Docker has removed, if dockerd was killed during
// its life. The Engine API no longer reaches any of it. All of it is named by the container's ID,
// which proves that it is ours.
func (d *daemon) clearLeftovers(ctx context.Context, info containerInfo, id string) {
	if !state.IsKey(id) {
		return
	}
	onHost := info.onHost(id)
	onHost.KillProcesses(ctx)
	taskErr := d.removeTask(ctx, info, id)
	onHost.RemoveCgroup()
	if err := errors.Join(taskErr, d.removeDir(id), d.removeLayer(ctx, id)); err != nil {
		logrus.WithError(err).WithField("container", id).Warn("Docker may have left a part of a removed container")
	}
}

// ReleasePod implements backend.Containers. It ends the shim that the pod's containers shared, if that has stayed.
func (b *Backend) ReleasePod(ctx context.Context, key string) {
	if api := b.containerd.Load(); api != nil {
		api.Shim(key).End(ctx)
	}
}

// removeTask removes the container from Docker's containerd, and then from its shim.
func (d *daemon) removeTask(ctx context.Context, info containerInfo, id string) error {
	api := d.containerd
	if api == nil {
		return nil
	}
	_, err := api.ContainerService().Get(ctx, id)
	if err == nil {
		if _, err := api.Tasks.Kill(ctx, &tasks.KillRequest{ContainerID: id, Signal: uint32(unix.SIGKILL), All: true}); err == nil {
			_, _ = api.Wait(ctx, id, "")
		}
		err = errors.Join(api.DeleteTask(ctx, id), containerdapi.IgnoreNotFound(api.ContainerService().Delete(ctx, id)))
	}
	ownShim := info.ShimGroup == ""
	shim := api.Shim(cmp.Or(info.ShimGroup, id))
	// The pause container is the last of its pod to be removed.
	shim.Dismiss(ctx, id, func() bool { return ownShim || info.Pause })
	if ownShim {
		shim.End(ctx)
	}
	return containerdapi.IgnoreNotFound(err)
}

// removeDir removes the container's directory from Docker's data root. It spares one that still has
// its configuration: that is a container which dockerd could not load, and may load at its next start.
func (d *daemon) removeDir(id string) error {
	dir := filepath.Join(d.info.DockerRootDir, "containers", id)
	if _, err := os.Lstat(filepath.Join(dir, "config.v2.json")); !errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return os.RemoveAll(dir)
}

// removeLayer unmounts the container's root, and deletes the lease by which Docker keeps its snapshots
// (createLayer in moby's daemon/containerd/image_snapshot.go).
func (d *daemon) removeLayer(ctx context.Context, id string) error {
	if !d.usesContainerdStore() {
		return nil
	}
	root := filepath.Join(d.info.DockerRootDir, "rootfs", d.info.Driver, id)
	for unix.Unmount(root, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) == nil {
		logrus.WithField("container", id).Debug("Unmounted a root that Docker had left")
	}
	_ = unix.Rmdir(root)
	if d.containerd == nil {
		return nil
	}
	// Looking first spares each removal a wait for the one writer of containerd's database.
	held, err := d.containerd.LeasesService().List(ctx, "id=="+id)
	if len(held) > 0 {
		err = d.containerd.LeasesService().Delete(ctx, held[0], leases.SynchronousDelete)
	}
	return containerdapi.IgnoreNotFound(err)
}
