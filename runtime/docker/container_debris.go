package docker

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"

	"github.com/containerd/containerd/api/services/containers/v1"
	"github.com/containerd/containerd/api/services/leases/v1"
	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/lostshim"
	"github.com/criserver/criserver/internal/state"
)

// clearDebris frees what outlives a container that Docker has removed, if dockerd was killed during
// its life. All of it is named by the container's ID, and Docker's API no longer reaches it.
func (d *daemon) clearDebris(ctx context.Context, ref backend.Ref, id string) {
	if !state.IsKey(id) {
		return
	}
	killStrays(ctx, ref, id)
	if d.underlay != nil {
		if err := d.underlay.removeTask(ctx, id, loadRecord(ref).ShimGroup); err != nil {
			logrus.WithError(err).WithField("container", id).Warn("Docker may have left a removed container's task in its containerd")
		}
	}
	removeUnusedCgroup(ref, id)
	if !d.usesContainerdStore() {
		return
	}
	root := filepath.Join(d.info.DockerRootDir, "rootfs", d.info.Driver, id)
	for unix.Unmount(root, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) == nil {
		logrus.WithField("container", id).Debug("Unmounted a root that Docker had left")
	}
	_ = unix.Rmdir(root)
	if d.underlay != nil {
		if err := d.underlay.releaseLayer(ctx, id); err != nil {
			logrus.WithError(err).WithField("container", id).Warn("Docker may have left a removed container's layer in its containerd")
		}
	}
}

func (u *underlay) removeTask(ctx context.Context, id, shimGroup string) error {
	defer lostshim.Dismiss(ctx, lostshim.Task{DaemonSocket: u.socket, Namespace: u.namespace, Group: cmp.Or(shimGroup, id), ID: id})
	ctx, cancel := u.request(ctx)
	defer cancel()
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
	ctx, cancel := u.request(ctx)
	defer cancel()
	client := leases.NewLeasesClient(u.conn)
	// Looking first spares each removal a wait for the database's one writer.
	held, err := client.List(ctx, &leases.ListRequest{Filters: []string{"id==" + id}})
	if len(held.GetLeases()) > 0 {
		_, err = client.Delete(ctx, &leases.DeleteRequest{ID: id, Sync: true})
	}
	return unlessAbsent(err)
}

func unlessAbsent(err error) error {
	if status.Code(err) == codes.NotFound {
		return nil
	}
	return err
}
