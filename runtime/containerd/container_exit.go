package containerd

import (
	"context"
	"fmt"
	"time"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host"
)

// An exit is how a container ended. It is stored state wherever the daemon may forget it before the core has it.
type exit struct {
	Code       int32     `json:"code"`
	FinishedAt time.Time `json:"finishedAt"`
	OOMKilled  bool      `json:"oomKilled,omitempty"`
}

// Inspect implements backend.Backend.
func (b *Backend) Inspect(ctx context.Context, ref backend.Ref) (backend.State, error) {
	daemon, c, p, err := b.open(ctx, ref)
	if err != nil {
		return backend.State{}, err
	}
	if c.undoing() {
		return backend.State{Phase: backend.Created}, nil
	}
	if seen := c.snapshot(); seen.launch != nil && seen.exit == nil {
		// After our restart, this is all that the gate knows of a task while its shim is slow to answer.
		b.shims.observe(p.podID, c.id, true)
	}
	process, err := daemon.process(ctx, c.id, "")
	if unlessAbsent(err) == nil {
		b.shims.observe(p.podID, c.id, err == nil)
	}
	switch {
	case absent(err):
		return b.inspectWithoutTask(ctx, daemon, c)
	case err != nil:
		return backend.State{}, failure("ask for the container's task", err)
	case process.GetStatus() == task.Status_UNKNOWN && c.snapshot().exit == nil:
		return backend.State{}, fmt.Errorf("the shim of container %s does not report its state", c.id)
	case process.GetStatus() == task.Status_CREATED:
		return backend.State{Phase: backend.Created}, nil
	case process.GetStatus() == task.Status_STOPPED, process.GetStatus() == task.Status_UNKNOWN:
		c.ended(process.GetExitStatus(), process.GetExitedAt())
		if err := b.drain(ctx, daemon, c, p); err != nil {
			return backend.State{}, err
		}
		return c.snapshot().exitedState(), nil
	default:
		b.await(c)
		state := c.snapshot().launch.state(backend.Running)
		state.PID, state.Sandboxed = int(process.GetPid()), p.sandboxed
		return state, nil
	}
}

// inspectWithoutTask tells apart a container that was never started, one whose task was deleted,
// and one that is gone.
func (b *Backend) inspectWithoutTask(ctx context.Context, daemon *connection, c *container) (backend.State, error) {
	if _, _, err := b.record(ctx, daemon, c.id); err != nil {
		return backend.State{}, err
	}
	// The wait may be about to bring the exit of a task that another client deleted at once. It brings
	// nothing while the process lives on in a shim that the daemon has lost.
	err := waitFor(ctx, func() bool {
		started := c.snapshot().launch
		return c.wait.Load() == nil || started == nil || host.Alive(started.PID, c.id)
	})
	seen := c.snapshot()
	if seen.exit == nil {
		return backend.State{Phase: backend.Created, MayHaveRun: seen.launch != nil}, err
	}
	c.closeFiles()
	return seen.exitedState(), nil
}

func (k knowledge) exitedState() backend.State {
	state := k.launch.state(backend.Exited)
	state.ExitCode, state.FinishedAt, state.OOMKilled = k.exit.Code, k.exit.FinishedAt, k.exit.OOMKilled
	state.KilledUnstarted = k.launch == nil && k.exit.Code == backend.KilledCode && !k.exit.OOMKilled
	return state
}

// ended records the first word of an exit.
func (c *container) ended(status uint32, at *timestamppb.Timestamp) {
	c.learn(func(k *knowledge) {
		if k.exit != nil {
			return
		}
		k.exit = &exit{Code: int32(status), FinishedAt: time.Now(), OOMKilled: c.sawOOM.Load()}
		if at.GetSeconds() > 0 {
			k.exit.FinishedAt = at.AsTime()
		}
	})
}

// saveExit does not fail: on a full disk, memory has to do.
func (c *container) saveExit() {
	if ended := c.snapshot().exit; ended != nil {
		_ = exitNote.Save(c.dir, *ended)
	}
}

// An exitWait is the goroutine that waits for one task's exit.
type exitWait struct {
	cancel context.CancelFunc
	done   chan struct{}
}

// await hints at a running container's exit. It does nothing if a wait is under way.
func (b *Backend) await(c *container) {
	ctx, cancel := context.WithCancel(b.life)
	wait := &exitWait{cancel, make(chan struct{})}
	if !c.wait.CompareAndSwap(nil, wait) {
		cancel()
		return
	}
	go func() {
		defer cancel()
		exited := b.waitForExit(ctx, c)
		c.wait.Store(nil)
		close(wait.done)
		if exited {
			b.hint(c.id)
		}
	}()
}

// endWait returns once no wait can report an exit any more.
func (c *container) endWait() {
	if wait := c.wait.Load(); wait != nil {
		wait.cancel()
		<-wait.done
	}
}

// waitForExit reports whether the container may have ended.
func (b *Backend) waitForExit(ctx context.Context, c *container) bool {
	for ctx.Err() == nil {
		daemon, err := b.daemon()
		if err == nil {
			var reply *tasksapi.WaitResponse
			if reply, err = daemon.tasks.Wait(ctx, &tasksapi.WaitRequest{ContainerID: c.id}); err == nil {
				c.ended(reply.GetExitStatus(), reply.GetExitedAt())
				return true
			}
		}
		if code := daemonCode(err); code != codes.Unavailable && code != codes.Canceled {
			// The task is gone or its shim died. Inspect will tell, once the daemon has cleaned up.
			return absent(err)
		}
		if b.waitAtShim(ctx, c) {
			return true
		}
		// A daemon that is back may already have been listed, with this wait taken for a live one.
		if b.current.Load() == daemon {
			return false
		}
	}
	return false
}

// waitAtShim waits without the daemon. When containerd 1.7 or later starts, it deletes the tasks
// that have ended and keeps no exit status, so we must have it by then.
func (b *Backend) waitAtShim(ctx context.Context, c *container) bool {
	started := c.snapshot().launch
	if started == nil {
		return false
	}
	reply, err := started.Shim.wait(ctx, b.options.Namespace, c.id)
	if err != nil {
		return false
	}
	c.ended(reply.GetExitStatus(), reply.GetExitedAt())
	c.saveExit()
	return true
}

// drain returns once an ended container's output is all in the spool. Usually the shim has already
// closed its files. Otherwise only deleting the task waits for that, and the daemon then forgets the exit.
func (b *Backend) drain(ctx context.Context, daemon *connection, c *container, p *plan) error {
	seen := c.snapshot()
	if seen.drained || p.pause {
		return nil
	}
	if seen.launch != nil && seen.launch.Shim.awaitOutput(ctx, func() bool { return b.shims.mayDelete(p.podID, c.id) }) {
		c.rescueOutput(b.life)
	} else {
		c.saveExit()
		if err := b.reap(ctx, daemon, c, p); err != nil {
			return err
		}
	}
	c.closeFiles()
	c.learn(func(k *knowledge) { k.drained = true })
	return nil
}
