package containerd

import (
	"context"
	"fmt"
	"os"

	"github.com/containerd/containerd/api/types/task"

	"github.com/criserver/criserver/internal/host/containerdapi"
)

// destroyTask kills and deletes a container's task, if it has one.
func (b *Backend) destroyTask(ctx context.Context, c *container, s *settings) error {
	if err := c.deletingTask.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.deletingTask.Release(1)
	if c.cached().taskDeleted {
		return nil
	}
	process, err := b.process(ctx, c, s)
	if containerdapi.IgnoreNotFound(err) != nil {
		return containerdapi.Failure("ask for the container's task", err)
	}
	hasTask := err == nil
	switch status := process.GetStatus(); {
	case !hasTask, status == task.Status_STOPPED:
	case status == task.Status_CREATED:
		_ = os.WriteFile(c.path(undoingFile), nil, 0o600)
		// Some runtimes, runsc among them, refuse to signal a container that was never started, and a
		// wait for it would never end. The OCI runtime kills a created container as it deletes it.
		s.killProcesses(ctx)
	default:
		if err := b.killTask(ctx, c, s, int(process.GetPid())); err != nil {
			return err
		}
		if _, err := b.api.Wait(ctx, c.id, ""); containerdapi.IgnoreNotFound(err) != nil {
			return containerdapi.Failure("wait for the container to die", err)
		}
	}
	if err := b.deleteTask(ctx, c, s, hasTask); err != nil {
		return err
	}
	if process.GetStatus() == task.Status_CREATED || c.undoing() {
		c.forgetTask()
	} else if hasTask {
		c.updateCache(func(cached *cache) { cached.taskDeleted = true })
	}
	return nil
}

// deleteTask asks even if there is no task. containerd 1.6, killed during a create, keeps a shim without
// one until it is told to delete it (https://github.com/containerd/containerd/issues/6860).
func (b *Backend) deleteTask(ctx context.Context, c *container, s *settings, hasTask bool) error {
	leave, err := b.shims.enterDelete(ctx, s.podID, c.id)
	if err != nil {
		return fmt.Errorf("another container of the pod is still starting: %w", err)
	}
	defer leave()
	if err := b.api.DeleteTask(ctx, c.id); err != nil || hasTask {
		return err
	}
	b.clearLostTask(ctx, c, s)
	return nil
}

// forgetTask drops all traces of a task that is gone, so that none is taken for the next one's.
func (c *container) forgetTask() {
	c.stopExitWait()
	c.closeFiles()
	c.updateCache(func(cached *cache) { *cached = cache{settings: cached.settings} })
	c.sawOOM.Store(false)
	for _, name := range []string{string(taskFile), string(exitFile), undoingFile} {
		_ = os.Remove(c.path(name))
	}
}

func (c *container) undoing() bool {
	_, err := os.Lstat(c.path(undoingFile))
	return err == nil
}
