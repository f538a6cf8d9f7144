package runtime

import (
	"context"
	"slices"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/proto/statev1"
)

const pauseEnded = "its pause container has ended"

// podUnsettled reports whether a pod's record may differ from the node, whose daemon listed these phases.
func (s *Service) podUnsettled(p *pod, phases map[string]backend.Phase, justConnected bool) bool {
	switch v := p.View(); v.GetPhase() {
	case statev1.Pod_CREATING, statev1.Pod_STOPPED:
		return p.Unfinished()
	case statev1.Pod_READY:
		pauseInDoubt := v.GetPausePid() != 0 && (justConnected || phases[v.GetPauseId()] != backend.Running)
		return pauseInDoubt || p.Unfinished() || !s.system.pinned(v.paths())
	}
	return true
}

// checkPod asks the daemon about a ready pod before it takes the pod's lock, and takes that only if something
// is wrong. Holding the lock would hold up the starts of a healthy pod's containers, and any stop.
func (s *Service) checkPod(p *pod) {
	if p.View().GetPhase() == statev1.Pod_READY {
		s.runner.Background(func(ctx context.Context) { s.lookForFault(ctx, p) })
	}
	if p.View().GetPhase() != statev1.Pod_READY || p.fault.Load() != nil || p.Unfinished() {
		s.pods.Check(p)
	}
}

func (s *Service) lookForFault(ctx context.Context, p *pod) {
	v := p.View()
	switch fault, err := s.faultOf(ctx, v); {
	case fault == pauseEnded && v.GetPauseOptional():
		s.forgetLatePause(ctx, p, v)
	case fault != "":
		p.fault.Store(&fault)
	case errclass.Unavailable.Ignore(err) != nil && ctx.Err() == nil:
		p.Log().WithError(err).Warn("Will check the pod sandbox again")
	}
}

// faultOf says what a ready pod has lost. Only a late pause container can come back.
func (s *Service) faultOf(ctx context.Context, v *podView) (string, error) {
	if !s.system.pinned(v.paths()) {
		return "its namespaces are no longer pinned", nil
	}
	if v.GetPausePid() == 0 {
		return "", nil
	}
	state, err := s.backend.Inspect(ctx, s.pauseRef(v))
	if errclass.NotFound.Ignore(err) != nil {
		return "", err
	}
	if state.Phase != backend.Running || int64(state.PID) != v.GetPausePid() {
		return pauseEnded, nil
	}
	if p := s.pods.ByKey(v.GetKey()); p != nil {
		p.pauseSandboxed.Store(state.Sandboxed)
	}
	return "", nil
}

// settlePod records that a pod has broken, and finishes a stop that was cut short. The caller holds its lock.
func (s *Service) settlePod(ctx context.Context, p *pod) error {
	if p.View().GetPhase() == statev1.Pod_READY {
		fault := p.fault.Load()
		if fault == nil {
			return nil
		}
		s.pods.Record(p, func(r *statev1.Pod) { r.Phase = statev1.Pod_BROKEN })
		s.announcePodBroken(p, *fault)
	}
	inUse := slices.ContainsFunc(p.containers(), func(c *container) bool { return c.View().live() })
	if p.View().GetPhase() == statev1.Pod_BROKEN && inUse {
		return nil // While something uses its address, ending it is kubelet's decision.
	}
	return s.stopPod(ctx, p)
}
