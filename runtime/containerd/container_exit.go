package containerd

import (
	"context"
	"fmt"
	"time"

	"github.com/containerd/containerd/api/types/task"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/internal/host/containerdapi"
	"github.com/criserver/criserver/internal/host/poll"
)

// An exit is how a container ended. It is saved, as stored state, whenever the daemon may forget it before the core has it.
type exit struct {
	Code       int32     `json:"code"`
	FinishedAt time.Time `json:"finishedAt"`
	OOMKilled  bool      `json:"oomKilled,omitempty"`
}

// Inspect implements backend.Tasks.
func (b *Backend) Inspect(ctx context.Context, ref backend.Ref) (backend.State, error) {
	c, s, err := b.open(ctx, ref)
	if err != nil {
		return backend.State{}, err
	}
	if c.undoing() {
		return backend.State{Phase: backend.Created}, nil
	}
	if cached := c.cached(); cached.task != nil && cached.exit == nil {
		// After our restart the gate knows of no task. Tell it before asking, because the shim may be slow
		// to answer, and the removal of a sibling would meanwhile take the shim for empty and kill it.
		b.shims.observe(s.podID, c.id, true)
	}
	process, err := b.process(ctx, c, s)
	if containerdapi.IgnoreNotFound(err) == nil {
		b.shims.observe(s.podID, c.id, err == nil)
	}
	switch {
	case containerdapi.IsNotFound(err):
		return b.inspectWithoutTask(ctx, c)
	case err != nil:
		return backend.State{}, containerdapi.Failure("ask for the container's task", err)
	case process.GetStatus() == task.Status_UNKNOWN && c.cached().exit == nil:
		return backend.State{}, fmt.Errorf("the shim of container %s does not report its state", c.id)
	case process.GetStatus() == task.Status_CREATED:
		return backend.State{Phase: backend.Created}, nil
	case process.GetStatus() == task.Status_STOPPED, process.GetStatus() == task.Status_UNKNOWN:
		c.recordExit(process.GetExitStatus(), process.GetExitedAt())
		c.resumeUnsavedStreams(b.life, s)
		if err := b.drain(ctx, c, s); err != nil {
			return backend.State{}, err
		}
		return c.cached().exitedState(), nil
	default:
		c.resumeUnsavedStreams(b.life, s)
		b.startExitWait(c)
		state := c.cached().task.state(backend.Running)
		state.PID, state.Sandboxed = int(process.GetPid()), s.sandboxed
		return state, nil
	}
}

// inspectWithoutTask tells apart a container that was never started, one whose task was deleted,
// and one that is gone.
func (b *Backend) inspectWithoutTask(ctx context.Context, c *container) (backend.State, error) {
	if _, _, err := b.record(ctx, c.id); err != nil {
		return backend.State{}, err
	}
	// Another client may have deleted the task as soon as it ended, and our wait is then about to return
	// the exit. Do not wait for that if the process is alive: it is in a shim that the daemon has lost.
	err := poll.Quick.Until(ctx, func() bool {
		started := c.cached().task
		return c.wait.Load() == nil || started == nil || host.Alive(started.PID, c.id)
	})
	cached := c.cached()
	if cached.exit == nil {
		return backend.State{Phase: backend.Created, MayHaveRun: cached.task != nil}, err
	}
	c.closeFiles()
	return cached.exitedState(), nil
}

func (cached cache) exitedState() backend.State {
	state := cached.task.state(backend.Exited)
	state.ExitCode, state.FinishedAt, state.OOMKilled = cached.exit.Code, cached.exit.FinishedAt, cached.exit.OOMKilled
	state.KilledUnstarted = cached.task == nil && cached.exit.Code == backend.KilledCode && !cached.exit.OOMKilled
	return state
}

// recordExit keeps the first report of an exit. It may come from a wait, an event or an inspect.
func (c *container) recordExit(status uint32, at *timestamppb.Timestamp) {
	c.updateCache(func(cached *cache) {
		if cached.exit != nil {
			return
		}
		cached.exit = &exit{Code: int32(status), FinishedAt: time.Now(), OOMKilled: c.sawOOM.Load() || cached.task.countedOOMKill()}
		if at.GetSeconds() > 0 {
			cached.exit.FinishedAt = at.AsTime()
		}
	})
}

// saveExit does not fail: on a full disk, memory has to do.
func (c *container) saveExit() {
	if ended := c.cached().exit; ended != nil {
		_ = exitFile.Save(c.dir, *ended)
	}
}

// drain returns once an ended container's output is all in the spool. Usually /proc shows that the shim
// has closed its files. Otherwise the only way to wait for that is to delete the task, which makes the
// daemon forget the exit, so the exit is saved first.
func (b *Backend) drain(ctx context.Context, c *container, s *settings) error {
	cached := c.cached()
	if cached.drained || s.pause {
		return nil
	}
	if cached.task != nil && cached.task.Shim.awaitOutput(ctx, func() bool { return b.shims.mayDelete(s.podID, c.id) }) {
		c.takeOverOutput(b.life)
	} else {
		c.saveExit()
		if err := b.destroyTask(ctx, c, s); err != nil {
			return err
		}
	}
	c.closeFiles()
	c.updateCache(func(cached *cache) {
		cached.drained = true
		// The event is all that tells of an OOM kill in a sandbox, and it can arrive after the exit.
		if cached.exit != nil && c.sawOOM.Load() {
			cached.exit = &exit{Code: cached.exit.Code, FinishedAt: cached.exit.FinishedAt, OOMKilled: true}
		}
	})
	return nil
}
