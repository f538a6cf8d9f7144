package runtime

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"syscall"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/proto/statev1"
)

const (
	// unknownCode is the exit code of a container whose end no one saw.
	unknownCode = 255
	// drainLimit bounds how long a hung log volume can hide an exit.
	drainLimit = time.Minute
)

type exit struct {
	code            int32
	reason, message string
	at              time.Time
}

// exitOf gives the reason OOMKilled to a container that failed after the kernel had killed any of its
// processes for memory, unless our own SIGKILL ended it. One that exits with 0 has got over the kill:
// kubelet would run such an init container again (isInitContainerFailed in pkg/kubelet/kuberuntime/helpers.go).
func (c *container) exitOf(state backend.State) exit {
	e := exit{code: state.ExitCode, reason: "Error", message: state.Message, at: cmp.Or(state.FinishedAt, time.Now())}
	killedAt := c.killedAt.Load()
	killedByUs := e.code == backend.KilledCode && killedAt != nil && killedAt.Before(e.at)
	oomKilled := c.endOOMWatch(e.code == backend.KilledCode && !killedByUs) || state.OOMKilled
	switch {
	case e.code == 0:
		e.reason = "Completed"
	case oomKilled && !killedByUs:
		e.reason = "OOMKilled"
	}
	return e
}

func (c *container) endOOMWatch(unexplainedKill bool) bool {
	watch := c.oom
	c.oom = nil
	return watch != nil && watch.End(unexplainedKill)
}

func unknownExit(message string) exit {
	return exit{code: unknownCode, reason: "Unknown", message: message, at: time.Now()}
}

func startFailure(message string) exit {
	return exit{code: backend.StartErrorCode, reason: "StartError", message: message, at: time.Now()}
}

// checkSoon asks the daemon about a container, off the caller's goroutine. Hints that come while one waits share it.
func (s *Service) checkSoon(c *container) {
	if c.queued.CompareAndSwap(false, true) {
		go s.checkQueued(c)
	}
}

func (s *Service) checkQueued(c *container) {
	waiting := true
	s.background(func(ctx context.Context) {
		err := c.lock.exclusive(ctx, func() error {
			waiting = false
			c.queued.Store(false)
			return s.check(ctx, c)
		})
		if err != nil && ctx.Err() == nil && !errors.Is(err, errclass.Unavailable) {
			c.log().WithError(err).Warn("Will check the container again")
		}
	})
	if waiting {
		c.queued.Store(false)
	}
}

// check brings a container's record in line with the daemon, and finishes what a crash cut short.
// It inspects under the lock, so it never overwrites a newer state.
func (s *Service) check(ctx context.Context, c *container) error {
	v := c.view.Load()
	switch {
	case c.gone.Load():
		return nil
	case c.abandoned.Load() || v.GetRemoving():
		return s.removeLocked(ctx, c)
	case !v.visible():
		return nil
	}
	if c.unsaved.Load() {
		s.note(c, func(*statev1.Container) {})
	}
	if v.GetPhase() == statev1.Container_EXITED {
		// The request of an interrupted start may still reach the daemon.
		again := c.released.Load() || c.interrupted.Load()
		if err := s.release(ctx, c); err != nil || !again {
			return err
		}
		return s.killRevived(ctx, c)
	}

	if v.live() && c.oom == nil {
		if group, err := s.backend.Cgroup(ctx, s.ref(c)); err == nil {
			c.oom = host.WatchOOM(group, v.GetOomKillsBefore())
		}
	}
	state, err := s.backend.Inspect(ctx, s.ref(c))
	switch {
	case errors.Is(err, errclass.NotFound):
		s.recordExit(ctx, c, unknownExit("the container was removed from "+s.traits.Name+" by something other than criserver"))
	case err != nil:
		return err
	case state.Phase != backend.Created:
		s.apply(ctx, c, state)
	case v.running() || v.live() && (state.MayHaveRun || c.pod.view.Load().GetBootId() != s.bootID):
		s.recordExit(ctx, c, unknownExit(s.traits.Name+" has lost the container's process, as it does when the node restarts"))
	case v.live() && c.interrupted.Load():
		s.recordExit(ctx, c, startFailure(errInterrupted.Error()))
	case v.live():
		if err := s.backend.Release(ctx, s.ref(c)); err != nil {
			return err
		}
		s.note(c, func(r *statev1.Container) { r.Phase = statev1.Container_CREATED })
	}
	return s.settleResources(ctx, c)
}

// apply takes a Running or Exited state from the daemon. The caller holds the container's lock.
func (s *Service) apply(ctx context.Context, c *container, state backend.State) {
	s.resumeLog(c)
	if c.oom != nil {
		c.oom.Arm()
	}
	if !state.Sandboxed {
		c.hostPID.Store(int64(state.PID))
	}
	if c.interrupted.Load() && state.ExitCode == backend.KilledCode && !c.view.Load().running() {
		s.recordExit(ctx, c, startFailure(errInterrupted.Error()))
		return
	}
	if state.KilledUnstarted && !c.view.Load().running() {
		s.recordExit(ctx, c, startFailure("the start was cut short, and the container's process was killed as it waited"))
		return
	}
	if v := c.view.Load(); !v.running() {
		if v.GetOomScoreOutdated() && state.Phase == backend.Running {
			if err := host.SetOOMScore(v.GetId(), state.PID, v.GetResources().GetOomScoreAdj()); err != nil {
				c.log().WithError(err).Warn("The container keeps the OOM score that it was created with")
			}
		}
		s.note(c, func(r *statev1.Container) {
			r.Phase, r.Pid, r.LayerDir = statev1.Container_RUNNING, int64(state.PID), state.LayerDir
			r.StartedAt = cmp.Or(state.StartedAt, state.FinishedAt, time.Now()).UnixNano()
		})
		s.options.Stats.Track(v.GetId(), state.PID, state.LayerDir)
		s.emit(c.pod, v.GetId(), runtimeapi.ContainerEventType_CONTAINER_STARTED_EVENT)
		s.plugins.Started(ctx, c.pod.view.Load().Pod, c.view.Load().Container)
		c.log().Info("Container is started")
		if c.pod.view.Load().GetPhase() == statev1.Pod_STOPPED {
			s.checkPodSoon(c.pod)
		}
	} else if state.Phase == backend.Running && int64(state.PID) != v.GetPid() {
		// Someone restarted it behind our back, faster than we could see it exit.
		s.note(c, func(r *statev1.Container) { r.Pid = int64(state.PID) })
		s.options.Stats.Track(v.GetId(), state.PID, v.GetLayerDir())
	}
	if state.Phase == backend.Exited {
		s.recordExit(ctx, c, c.exitOf(state))
	}
}

// recordExit reports an exit once, after the log is drained: `kubectl logs -f` stops when it sees it.
func (s *Service) recordExit(ctx context.Context, c *container, e exit) {
	c.endOOMWatch(false)
	drained := s.drainLog(ctx, c)
	s.note(c, func(r *statev1.Container) {
		r.Phase, r.Pid, r.PendingResources, r.LogUnfinished = statev1.Container_EXITED, 0, nil, !drained
		r.ExitCode, r.Reason, r.Message = e.code, e.reason, strings.ToValidUTF8(e.message, "\uFFFD")
		r.FinishedAt = max(e.at.UnixNano(), r.GetStartedAt())
	})
	v := c.view.Load()
	s.options.Stats.Track(v.GetId(), 0, v.GetLayerDir())
	if e.reason == "OOMKilled" {
		s.options.Metrics.OOMKilled()
	}
	s.applyUpdatesSoon(s.plugins.Stopped(ctx, c.pod.view.Load().Pod, v.Container))
	s.emit(c.pod, v.GetId(), runtimeapi.ContainerEventType_CONTAINER_STOPPED_EVENT)
	c.end()
	c.log().WithField("code", e.code).WithField("reason", e.reason).Info("Container has exited")

	s.checkSoon(c) // Releasing it need not hold up whoever waits for the exit.
	if c.pod.view.Load().GetPhase() == statev1.Pod_BROKEN {
		s.checkPodSoon(c.pod)
	}
}

// drainLog reports whether all of the container's output is in its log.
func (s *Service) drainLog(ctx context.Context, c *container) bool {
	follower := c.follower.Load()
	if follower == nil {
		return !c.view.Load().live()
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), drainLimit)
	defer cancel()
	if err := follower.Finish(ctx); err != nil {
		c.log().WithError(err).Warn("The log will be finished later")
		return false
	}
	c.follower.Store(nil)
	return true
}

// killRevived ends a container that was started again behind our back. kubelet has been told of its
// exit and runs a replacement, so the two would share the pod's ports and volumes.
func (s *Service) killRevived(ctx context.Context, c *container) error {
	state, err := s.backend.Inspect(ctx, s.ref(c))
	if err != nil || state.Phase != backend.Running {
		return errclass.NotFound.Ignore(err)
	}
	c.log().Warn("Killing a container that was started again after its exit")
	return s.backend.Signal(ctx, s.ref(c), syscall.SIGKILL)
}

// release frees an exited container in the daemon. The daemon's memory of the exit is the only one until ours is saved.
func (s *Service) release(ctx context.Context, c *container) error {
	if c.view.Load().GetLogUnfinished() && s.follow(c) == nil && s.drainLog(ctx, c) {
		s.note(c, func(r *statev1.Container) { r.LogUnfinished = false })
	}
	if c.released.Load() || c.unsaved.Load() {
		return nil
	}
	if err := errclass.NotFound.Ignore(s.backend.Release(ctx, s.ref(c))); err != nil {
		return err
	}
	c.released.Store(true)
	return nil
}
