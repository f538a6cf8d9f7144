package docker

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/api/services/containers/v1"
	"github.com/containerd/containerd/api/services/leases/v1"
	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/host/shim"
	"github.com/criserver/criserver/internal/state"
)

// clearDebris frees what outlives a container that Docker has removed, if dockerd was killed during
// its life. All of it is named by the container's ID, and Docker's API no longer reaches it.
func (d *daemon) clearDebris(ctx context.Context, saved record, id string) {
	if !state.IsKey(id) {
		return
	}
	saved.killStrays(ctx, id)
	var err error
	if d.underlay != nil {
		err = d.underlay.removeTask(ctx, id)
		group := d.underlay.shimGroup(cmp.Or(saved.ShimGroup, id))
		group.Dismiss(ctx, id, func() bool { return saved.ShimGroup == "" || saved.Pause })
		if saved.ShimGroup == "" {
			group.End(ctx)
		}
	}
	saved.removeUnusedCgroup(id)
	if err := errors.Join(err, d.freeFiles(ctx, id)); err != nil {
		logrus.WithError(err).WithField("container", id).Warn("Docker may have left a part of a removed container")
	}
}

// ReleasePod ends the shim that the pod's containers shared, if it has stayed.
func (b *Backend) ReleasePod(ctx context.Context, key string) {
	if u := b.underlay.Load(); u != nil {
		u.shimGroup(key).End(ctx)
	}
}

func (u *underlay) shimGroup(name string) shim.Group {
	return shim.Group{DaemonSocket: u.socket, Namespace: u.namespace, Name: name}
}

// freeFiles removes the directory and the layer of a container that Docker does not have.
func (d *daemon) freeFiles(ctx context.Context, id string) error {
	var err error
	if !d.hasSaved(id) {
		err = os.RemoveAll(d.containerDir(id))
	}
	if !d.usesContainerdStore() {
		return err
	}
	root := filepath.Join(d.info.DockerRootDir, "rootfs", d.info.Driver, id)
	for unix.Unmount(root, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) == nil {
		logrus.WithField("container", id).Debug("Unmounted a root that Docker had left")
	}
	_ = unix.Rmdir(root)
	if d.underlay == nil {
		return err
	}
	return errors.Join(err, d.underlay.releaseLayer(ctx, id))
}

func (d *daemon) containerDir(id string) string {
	return filepath.Join(d.info.DockerRootDir, "containers", id)
}

// hasSaved also sees a container that dockerd could not load, of which its API says nothing.
func (d *daemon) hasSaved(id string) bool {
	_, err := os.Lstat(filepath.Join(d.containerDir(id), "config.v2.json"))
	return !errors.Is(err, os.ErrNotExist)
}

func (u *underlay) removeTask(ctx context.Context, id string) error {
	ctx = u.scope(ctx)
	records, processes := containers.NewContainersClient(u.conn), tasks.NewTasksClient(u.conn)
	if _, err := records.Get(ctx, &containers.GetContainerRequest{ID: id}); err != nil {
		return unlessAbsent(err)
	}
	if _, err := processes.Kill(ctx, &tasks.KillRequest{ContainerID: id, Signal: uint32(unix.SIGKILL), All: true}); err == nil {
		_, _ = processes.Wait(ctx, &tasks.WaitRequest{ContainerID: id})
	}
	_, taskErr := processes.Delete(ctx, &tasks.DeleteTaskRequest{ContainerID: id})
	_, recordErr := records.Delete(ctx, &containers.DeleteContainerRequest{ID: id})
	return errors.Join(unlessAbsent(taskErr), unlessAbsent(recordErr))
}

// releaseLayer deletes the lease by which Docker keeps a container's snapshots.
func (u *underlay) releaseLayer(ctx context.Context, id string) error {
	ctx = u.scope(ctx)
	client := leases.NewLeasesClient(u.conn)
	// Looking first spares each removal a wait for the database's one writer.
	held, err := client.List(ctx, &leases.ListRequest{Filters: []string{"id==" + id}})
	if len(held.GetLeases()) > 0 {
		_, err = client.Delete(ctx, &leases.DeleteRequest{ID: id, Sync: true})
	}
	return unlessAbsent(err)
}
