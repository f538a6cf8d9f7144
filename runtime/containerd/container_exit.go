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
	reply, err := daemon.tasks.Get(ctx, &tasksapi.GetRequest{ContainerID: c.id})
	switch process := reply.GetProcess(); {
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
		state.PID = int(process.GetPid())
		return state, nil
	}
}

// inspectWithoutTask tells apart a container that was never started, one whose task was deleted,
// and one that is gone.
func (b *Backend) inspectWithoutTask(ctx context.Context, daemon *connection, c *container) (backend.State, error) {
	if _, _, err := b.record(ctx, daemon, c.id); err != nil {
		return backend.State{}, err
	}
	// The wait may be about to bring the exit of a task that another client deleted at once.
	poll(ctx, time.Second, func() bool { return !c.awaited.Load() })
	seen := c.snapshot()
	if seen.exit == nil {
		return backend.State{Phase: backend.Created, MayHaveRun: seen.launch != nil}, ctx.Err()
	}
	c.closeFiles()
	return seen.exitedState(), nil
}

func (k knowledge) exitedState() backend.State {
	state := k.launch.state(backend.Exited)
	state.ExitCode, state.FinishedAt, state.OOMKilled = k.exit.Code, k.exit.FinishedAt, k.exit.OOMKilled
	state.KilledUnstarted = k.launch == nil && uint32(k.exit.Code) == killedStatus && !k.exit.OOMKilled
	return state
}

// ended records the first word of an exit. It must come before the task's deletion takes the cgroup away.
func (c *container) ended(status uint32, at *timestamppb.Timestamp) {
	c.learn(func(k *knowledge) {
		if k.exit != nil {
			return
		}
		k.exit = &exit{Code: int32(status), FinishedAt: time.Now()}
		if at.GetSeconds() > 0 {
			k.exit.FinishedAt = at.AsTime()
		}
		var watch oomWatch
		if k.launch != nil {
			watch = k.launch.OOM
		}
		suspect := status != 0 && !c.killed.Load()
		k.exit.OOMKilled = suspect && c.sawOOM.Load()
		// The counters are consulted in any case, so that no other container is blamed for these kills.
		if watch.settle(suspect && status == killedStatus, k.oomAlarm) && suspect {
			k.exit.OOMKilled = true
		}
	})
}

// saveExit does not fail: on a full disk, memory has to do.
func (c *container) saveExit() {
	if ended := c.snapshot().exit; ended != nil {
		_ = exitNote.Save(c.dir, *ended)
	}
}

// await hints at a running container's exit. It does nothing if a wait is under way.
func (b *Backend) await(c *container) {
	if !c.awaited.CompareAndSwap(false, true) {
		return
	}
	go func() {
		exited := b.waitForExit(c)
		c.awaited.Store(false)
		if exited {
			b.hint(c.id)
		}
	}()
}

// waitForExit reports whether the container may have ended.
func (b *Backend) waitForExit(c *container) bool {
	for b.life.Err() == nil {
		daemon, err := b.daemon()
		if err == nil {
			var reply *tasksapi.WaitResponse
			if reply, err = daemon.tasks.Wait(b.life, &tasksapi.WaitRequest{ContainerID: c.id}); err == nil {
				c.ended(reply.GetExitStatus(), reply.GetExitedAt())
				return true
			}
		}
		if code := daemonCode(err); code != codes.Unavailable && code != codes.Canceled {
			// The task is gone or its shim died. Inspect will tell, once the daemon has cleaned up.
			return absent(err)
		}
		if b.waitAtShim(c) {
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
func (b *Backend) waitAtShim(c *container) bool {
	started := c.snapshot().launch
	if started == nil {
		return false
	}
	reply, err := started.Shim.wait(b.life, b.options.Namespace, c.id)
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
	if seen.launch != nil && len(seen.launch.Shim.Outputs) > 0 && poll(ctx, 250*time.Millisecond, seen.launch.Shim.closedOutput) {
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

// poll reports whether a condition, which is expected within moments, came true in time.
func poll(ctx context.Context, limit time.Duration, condition func() bool) bool {
	deadline := time.Now().Add(limit)
	for pause := 100 * time.Microsecond; !condition(); pause = min(2*pause, 10*time.Millisecond) {
		if ctx.Err() != nil || time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
	}
	return true
}
