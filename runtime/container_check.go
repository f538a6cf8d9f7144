package runtime

import (
	"cmp"
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/proto/statev1"
)

// unsettled reports whether a container's record may differ from the daemon, which listed these phases.
// Just after connecting every running container counts, since a list may lag.
func (c *container) unsettled(phases map[string]backend.Phase, justConnected bool) bool {
	v := c.View()
	if c.Unfinished() || v.GetPendingResources() != nil || v.GetLogUnfinished() {
		return true
	}
	phase, present := phases[v.GetId()]
	switch v.GetPhase() {
	case statev1.Container_CREATING:
		return false
	case statev1.Container_CREATED:
		return !present || phase != backend.Created
	case statev1.Container_RUNNING:
		return phase != backend.Running || c.log.Load() == nil || justConnected
	case statev1.Container_EXITED:
		return phase == backend.Running || phase == backend.Exited && !c.released.Load()
	}
	return true
}

// settleContainer brings a container's record in line with the daemon, and finishes a start or an
// update that was cut short. The caller holds its lock.
func (s *Service) settleContainer(ctx context.Context, c *container) error {
	v := c.View()
	if v.GetPhase() == statev1.Container_EXITED {
		return s.settleExited(ctx, c)
	}
	if v.live() {
		s.refreshOOMWatch(ctx, c) // This comes first, because an inspect may remove an ended container's cgroup.
	}
	state, err := s.backend.Inspect(ctx, s.ref(c))
	c.inspectErr.Store(nil)
	switch {
	case errors.Is(err, errclass.NotFound):
		s.recordExit(ctx, c, unknownExit("the container was removed from "+s.traits.Name+" by something other than criserver"))
	case err != nil:
		c.inspectErr.Store(&err)
		return err
	case state.Phase != backend.Created:
		s.applyState(ctx, c, state)
	case !v.live():
	case v.running() || state.MayHaveRun || c.pod.View().GetBootId() != s.system.bootID:
		s.recordExit(ctx, c, unknownExit(s.traits.Name+" has lost the container's process, as it does when the node restarts"))
	case c.interrupted.Load():
		s.recordExit(ctx, c, startFailure(errInterrupted.Error()))
	default:
		if err := s.undoStart(ctx, c); err != nil {
			return err
		}
	}
	return s.settleResources(ctx, c)
}

// undoStart takes back a start that was cut short before the command ran, so that it can be tried again.
func (s *Service) undoStart(ctx context.Context, c *container) error {
	c.closeOOMWatch()
	if err := s.backend.Release(ctx, s.ref(c)); err != nil {
		return err
	}
	s.containers.Record(c, func(r *statev1.Container) { r.Phase = statev1.Container_CREATED })
	return nil
}

// applyState takes a Running or Exited state from the daemon. The caller holds the container's lock.
func (s *Service) applyState(ctx context.Context, c *container, state backend.State) {
	s.resumeLog(c)
	if state.Phase == backend.Running {
		s.refreshOOMWatch(ctx, c)
	}
	if !state.Sandboxed {
		c.hostPID.Store(int64(state.PID))
	}
	switch v := c.View(); {
	case v.running() && state.Phase == backend.Running && int64(state.PID) != v.GetPid():
		// Someone restarted it behind our back, faster than we could see it exit.
		s.containers.Record(c, func(r *statev1.Container) { r.Pid = int64(state.PID) })
		s.options.Stats.Track(v.GetId(), state.PID, v.GetLayerDir())
	case v.running():
	case c.interrupted.Load() && state.ExitCode == backend.KilledCode:
		s.recordExit(ctx, c, startFailure(errInterrupted.Error()))
		return
	case state.KilledUnstarted:
		s.recordExit(ctx, c, startFailure("the start was cut short, and the container's process was killed as it waited"))
		return
	default:
		s.recordStart(ctx, c, state)
	}
	if state.Phase == backend.Exited {
		s.recordExit(ctx, c, c.exitOf(state))
	}
}

func (s *Service) recordStart(ctx context.Context, c *container, state backend.State) {
	v := c.View()
	if v.GetOomScoreOutdated() && state.Phase == backend.Running {
		if err := s.system.setOOMScore(v.GetId(), state.PID, v.GetResources().GetOomScoreAdj()); err != nil {
			c.Log().WithError(err).Warn("The container keeps the OOM score that it was created with")
		}
	}
	s.containers.Record(c, func(r *statev1.Container) {
		r.Phase, r.Pid, r.LayerDir = statev1.Container_RUNNING, int64(state.PID), state.LayerDir
		r.StartedAt = cmp.Or(state.StartedAt, state.FinishedAt, time.Now()).UnixNano()
	})
	s.options.Stats.Track(v.GetId(), state.PID, state.LayerDir)
	s.announceStarted(ctx, c)
	if c.pod.View().GetPhase() == statev1.Pod_STOPPED {
		go s.checkPod(c.pod) // A start that the server sent before it crashed has landed late, and the check kills it.
	}
}

// settleExited finishes the log of an exited container, frees it in the daemon, and keeps it dead.
func (s *Service) settleExited(ctx context.Context, c *container) error {
	if c.View().GetLogUnfinished() && s.openLog(c) == nil && c.drainLog(ctx) {
		s.containers.Record(c, func(r *statev1.Container) { r.LogUnfinished = false })
	}
	// The check that follows the exit at once need not look for a new process, unless the request of an
	// interrupted start may still reach the daemon.
	mayRunAgain := c.released.Load() || c.interrupted.Load()
	// Until our record is saved, the daemon's memory of the exit is the only one that outlives a crash.
	if !c.released.Load() && !c.Unsaved() {
		if err := errclass.NotFound.Ignore(s.backend.Release(ctx, s.ref(c))); err != nil {
			return err
		}
		c.released.Store(true)
	}
	if !mayRunAgain {
		return nil
	}
	// kubelet has been told of the exit and runs a replacement, which would share the pod's ports and volumes with this one.
	state, err := s.backend.Inspect(ctx, s.ref(c))
	if err != nil || state.Phase != backend.Running {
		return errclass.NotFound.Ignore(err)
	}
	c.Log().Warn("Killing a container that was started again after its exit")
	return s.backend.Signal(ctx, s.ref(c), syscall.SIGKILL)
}
