package containerd

import (
	"cmp"
	"context"

	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host"
)

// AbortStart implements backend.Tasks. Cancelling the request would not do: the shim never hears of
// that, and the daemon would clean up while the OCI runtime is still at work (TaskManager.Create in
// containerd's core/runtime/v2/task_manager.go).
func (b *Backend) AbortStart(ctx context.Context, ref backend.Ref) {
	starting := host.Container{ID: cmp.Or(ref.ID, ref.Key)}
	if c := b.tracked(starting.ID); c != nil {
		c.createRetry.Stop()
		if s := c.cached().settings; s != nil && !s.sandboxed {
			starting = s.onHost
		}
	}
	starting.AbortStart(ctx)
}

// killProcesses empties the container's cgroup, unless that holds a sandbox.
func (s *settings) killProcesses(ctx context.Context) {
	if !s.sandboxed {
		s.onHost.KillProcesses(ctx)
	}
}

// killTask signals the main process itself where it can, which spares a run of the OCI runtime.
func (b *Backend) killTask(ctx context.Context, c *container, s *settings, pid int) error {
	if !s.sandboxed && host.Signal(ctx, pid, c.id, unix.SIGKILL) {
		return nil
	}
	return b.api.Signal(ctx, c.id, "", unix.SIGKILL)
}

// kill kills the command and its children through the kernel, because the API signals only the command
// itself. In a sandbox the API is all that there is.
func (e *execution) kill(ctx context.Context, pid int) {
	if !e.sandboxed && host.KillTree(pid, e.containerID) == nil {
		return
	}
	ctx, cancel := detach(ctx)
	defer cancel()
	_ = e.backend.api.Signal(ctx, e.containerID, e.id, unix.SIGKILL)
}
