package containerd

import (
	"context"
	"path/filepath"
	"syscall"

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	"github.com/containerd/containerd/api/types/task"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// Signal implements backend.Tasks. When the main process dies, the kernel or the shim kills the rest.
func (b *Backend) Signal(ctx context.Context, ref backend.Ref, signal syscall.Signal) error {
	c, _, err := b.open(ctx, ref)
	if err != nil {
		return err
	}
	// A kill request fails if the shim is slow to answer, so first wait until it does answer.
	process, err := b.api.Process(ctx, c.id, "")
	if err != nil || process.GetStatus() == task.Status_STOPPED {
		return containerdapi.Failure("ask for the container's task", containerdapi.IgnoreNotFound(err))
	}
	return b.api.Signal(ctx, c.id, "", signal)
}

// Release implements backend.Tasks.
func (b *Backend) Release(ctx context.Context, ref backend.Ref) error {
	c, s, err := b.open(ctx, ref)
	if containerdapi.IsNotFound(err) {
		return unmountChildren(filepath.Join(ref.Dir, imagesDir))
	}
	if err != nil {
		return err
	}
	if err := b.destroyTask(ctx, c, s); err != nil {
		return err
	}
	c.closeFiles()
	if c.cached().exit == nil {
		// The start was undone, and may be tried again.
		c.interrupted.Store(true)
		return nil
	}
	// Drop the process spec, which only an exec needs: an exited container may be kept for long.
	lean := *s
	lean.process = &specs.Process{}
	c.updateCache(func(cached *cache) { cached.settings = &lean })
	return b.unmountImageVolumes(ctx, c, s)
}

// Remove implements backend.Containers.
func (b *Backend) Remove(ctx context.Context, ref backend.Ref) error {
	if err := b.Release(ctx, ref); err != nil {
		return err
	}
	c, s, err := b.open(ctx, ref)
	if err != nil {
		return containerdapi.IgnoreNotFound(err)
	}
	if err := b.unmountImageVolumes(ctx, c, s); err != nil {
		return err
	}
	b.clearLeftovers(ctx, c, s)
	if _, err := b.api.Records.Delete(ctx, &containersapi.DeleteContainerRequest{ID: c.id}); containerdapi.IgnoreNotFound(err) != nil {
		return containerdapi.Failure("delete the container from containerd", err)
	}
	b.forget(c)
	// With the record gone the daemon collects its snapshots. This only makes the large one go now.
	_ = b.api.SnapshotService(s.snapshotter).Remove(ctx, c.id)
	return nil
}
