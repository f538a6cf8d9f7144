package containerd

import (
	"context"
	"os"
	"path/filepath"
	"syscall"
	"time"

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/proctree"
)

// Signal implements backend.Backend. When the main process dies, the kernel or the shim kills the rest.
func (b *Backend) Signal(ctx context.Context, ref backend.Ref, signal syscall.Signal) error {
	daemon, c, p, err := b.open(ctx, ref)
	if err != nil {
		return err
	}
	reply, err := daemon.tasks.Get(ctx, &tasksapi.GetRequest{ContainerID: c.id})
	if err != nil {
		return failure("ask for the container's task", unlessAbsent(err))
	}
	return c.signal(ctx, daemon, p, reply.GetProcess(), signal)
}

func (c *container) signal(ctx context.Context, daemon *connection, p *plan, process *task.Process, signal syscall.Signal) error {
	if process.GetStatus() == task.Status_STOPPED {
		return nil
	}
	if signal == unix.SIGKILL {
		c.killed.Store(true)
	}
	if process.GetStatus() == task.Status_RUNNING && !p.sandboxed && signalDirectly(int(process.GetPid()), c.id, signal) {
		return nil
	}
	_, err := daemon.tasks.Kill(ctx, &tasksapi.KillRequest{ContainerID: c.id, Signal: uint32(signal)})
	if err = unlessAbsent(err); err != nil {
		c.killed.Store(false)
	}
	return failure("signal the container", err)
}

// signalDirectly spares the shim a run of the OCI runtime.
func signalDirectly(pid int, id string, signal syscall.Signal) bool {
	main, err := proctree.Open(pid, id)
	if err != nil {
		return false
	}
	defer main.Close()
	return main.Signal(signal) == nil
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
	reply, err := daemon.tasks.Get(ctx, &tasksapi.GetRequest{ContainerID: c.id})
	if reply.GetProcess().GetStatus() == task.Status_CREATED {
		_ = os.WriteFile(c.path(undoingFile), nil, 0o600)
	}
	neverRan := reply.GetProcess().GetStatus() == task.Status_CREATED || c.undoing()
	if absent(err) {
		// containerd 1.6, killed during a create, keeps a shim with no task until it is told to delete that task.
		if err := b.deleteTask(ctx, daemon, c, p); err != nil {
			return err
		}
		killStrays(ctx, c, p)
		b.dismissShim(ctx, c, p)
		removeCgroup(p.cgroupsPath, c.id)
		if neverRan {
			c.forgetTask(ctx)
		}
		return nil
	}
	if err != nil {
		return failure("ask for the container's task", err)
	}
	if err := c.signal(ctx, daemon, p, reply.GetProcess(), unix.SIGKILL); err != nil {
		return err
	}
	if reply.GetProcess().GetStatus() != task.Status_STOPPED {
		if _, err := daemon.tasks.Wait(ctx, &tasksapi.WaitRequest{ContainerID: c.id}); unlessAbsent(err) != nil {
			return failure("wait for the container to die", err)
		}
	}
	if err := b.deleteTask(ctx, daemon, c, p); err != nil {
		return err
	}
	if neverRan {
		c.forgetTask(ctx)
	} else {
		c.learn(func(k *knowledge) { k.reaped = true })
	}
	return nil
}

// deleteTask asks again if the shim hung up: when a pod's last tasks are deleted together, it may
// leave before it has answered for each.
func (b *Backend) deleteTask(ctx context.Context, daemon *connection, c *container, p *plan) error {
	defer b.shims.enter(ctx, p.podID, shared)()
	var err error
	poll(ctx, 10*time.Second, func() bool {
		_, err = daemon.tasks.Delete(ctx, &tasksapi.DeleteTaskRequest{ContainerID: c.id})
		return unlessAbsent(err) == nil || !shimHungUp(err)
	})
	return failure("delete the container's task", unlessAbsent(err))
}

// forgetTask drops all traces of a task that is gone, so that none is taken for the next one's.
func (c *container) forgetTask(ctx context.Context) {
	poll(ctx, time.Second, func() bool { return !c.awaited.Load() })
	c.closeFiles()
	c.learn(func(k *knowledge) { *k = knowledge{plan: k.plan} })
	c.killed.Store(false)
	c.sawOOM.Store(false)
	for _, name := range []string{string(launchNote), string(exitNote), undoingFile} {
		_ = os.Remove(c.path(name))
	}
}

func (c *container) undoing() bool {
	_, err := os.Lstat(c.path(undoingFile))
	return err == nil
}
