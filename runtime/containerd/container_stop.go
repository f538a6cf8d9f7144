package containerd

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host"
)

// Signal implements backend.Backend. When the main process dies, the kernel or the shim kills the rest.
func (b *Backend) Signal(ctx context.Context, ref backend.Ref, signal syscall.Signal) error {
	daemon, c, _, err := b.open(ctx, ref)
	if err != nil {
		return err
	}
	// The request for a signal does not wait for a slow shim, and this does.
	process, err := daemon.process(ctx, c.id, "")
	if err != nil || process.GetStatus() == task.Status_STOPPED {
		return failure("ask for the container's task", unlessAbsent(err))
	}
	return daemon.signal(ctx, c.id, signal)
}

func (daemon *connection) signal(ctx context.Context, id string, signal syscall.Signal) error {
	_, err := daemon.tasks.Kill(ctx, &tasksapi.KillRequest{ContainerID: id, Signal: uint32(signal)})
	return failure("signal the container", unlessAbsent(err))
}

// Release implements backend.Backend.
func (b *Backend) Release(ctx context.Context, ref backend.Ref) error {
	daemon, c, p, err := b.open(ctx, ref)
	if absent(err) {
		return unmountChildren(filepath.Join(ref.Dir, imagesDir))
	}
	if err != nil {
		return err
	}
	if err := b.reap(ctx, daemon, c, p); err != nil {
		return err
	}
	c.closeFiles()
	if c.snapshot().exit == nil {
		// The start was undone, and may be tried again.
		c.interrupted.Store(true)
		return nil
	}
	// No exec can follow, and an exited container may be kept for long.
	lean := *p
	lean.process = &specs.Process{}
	c.learn(func(k *knowledge) { k.plan = &lean })
	return unmountChildren(c.path(imagesDir))
}

// Remove implements backend.Backend.
func (b *Backend) Remove(ctx context.Context, ref backend.Ref) error {
	if err := b.Release(ctx, ref); err != nil {
		return err
	}
	daemon, c, p, err := b.open(ctx, ref)
	if err != nil {
		return unlessAbsent(err)
	}
	if err := unmountChildren(c.path(imagesDir)); err != nil {
		return err
	}
	b.clearRuntimeState(ctx, c, p)
	if _, err := daemon.records.Delete(ctx, &containersapi.DeleteContainerRequest{ID: c.id}); unlessAbsent(err) != nil {
		return failure("delete the container from containerd", err)
	}
	b.forget(c)
	// With the record gone the daemon collects its snapshots. This only makes the large one go now.
	_ = daemon.SnapshotService(p.snapshotter).Remove(ctx, c.id)
	return nil
}

// reap kills and deletes a container's task, if it has one.
func (b *Backend) reap(ctx context.Context, daemon *connection, c *container, p *plan) error {
	if err := c.reaping.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.reaping.Release(1)
	if c.snapshot().reaped {
		return nil
	}
	process, err := daemon.process(ctx, c.id, "")
	if unlessAbsent(err) != nil {
		return failure("ask for the container's task", err)
	}
	hasTask := err == nil
	switch status := process.GetStatus(); {
	case !hasTask, status == task.Status_STOPPED:
	case status == task.Status_CREATED:
		_ = os.WriteFile(c.path(undoingFile), nil, 0o600)
		// Some runtimes, runsc among them, refuse to signal a container that was never started, and a
		// wait for it would never end. The OCI runtime kills a created container as it deletes it.
		killStrays(ctx, c, p)
	default:
		if p.sandboxed || !host.Signal(ctx, int(process.GetPid()), c.id, unix.SIGKILL) {
			if err := daemon.signal(ctx, c.id, unix.SIGKILL); err != nil {
				return err
			}
		}
		if _, err := daemon.tasks.Wait(ctx, &tasksapi.WaitRequest{ContainerID: c.id}); unlessAbsent(err) != nil {
			return failure("wait for the container to die", err)
		}
	}
	if err := b.deleteTask(ctx, daemon, c, p, hasTask); err != nil {
		return err
	}
	if process.GetStatus() == task.Status_CREATED || c.undoing() {
		c.forgetTask()
	} else if hasTask {
		c.learn(func(k *knowledge) { k.reaped = true })
	}
	return nil
}

// deleteTask asks even if there is no task: containerd 1.6, killed during a create, keeps a shim with
// none until it is told to delete it.
func (b *Backend) deleteTask(ctx context.Context, daemon *connection, c *container, p *plan, hasTask bool) error {
	leave, err := b.shims.enterDelete(ctx, p.podID, c.id)
	if err != nil {
		return fmt.Errorf("another container of the pod is still starting: %w", err)
	}
	defer leave()
	if err := daemon.deleteTask(ctx, c.id); err != nil || hasTask {
		return err
	}
	if !p.sandboxed {
		killStrays(ctx, c, p)
		b.shimGroup(p.podID).Dismiss(ctx, c.id, func() bool { return b.shims.alone(p.podID, c.id) })
	}
	removeCgroup(p.cgroupsPath, c.id)
	return nil
}

// forgetTask drops all traces of a task that is gone, so that none is taken for the next one's.
func (c *container) forgetTask() {
	c.endWait()
	c.closeFiles()
	c.learn(func(k *knowledge) { *k = knowledge{plan: k.plan} })
	c.sawOOM.Store(false)
	for _, name := range []string{string(launchNote), string(exitNote), undoingFile} {
		_ = os.Remove(c.path(name))
	}
}

func (c *container) undoing() bool {
	_, err := os.Lstat(c.path(undoingFile))
	return err == nil
}
