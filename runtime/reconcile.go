package runtime

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/network"
	"github.com/criserver/criserver/proto/statev1"
)

const (
	// checksAtOnce keeps a reconcile from swamping a daemon that has just come back.
	checksAtOnce = 8
	// stuckAfter is how long a reconcile waits with no check finishing. Those left go on by themselves.
	stuckAfter = time.Second
)

// reconcile lists the daemon and checks each object that may differ from its record. The list only
// chooses what to check. On a fresh connection every live object is checked, since a list may lag.
func (s *Service) reconcile(ctx context.Context, fresh bool) error {
	s.reconciling.Lock()
	defer s.reconciling.Unlock()
	limited, cancel := context.WithTimeout(ctx, supervisorLimit)
	defer cancel()
	listed, err := s.backend.List(limited)
	if err != nil {
		return fmt.Errorf("list containers: %w", err)
	}
	checks := s.adoptOrphans(limited, listed, !s.reconciled)
	s.reconciled = true

	phases := make(map[string]backend.Phase, len(listed))
	for _, item := range listed {
		phases[item.ID] = item.Phase
	}
	pods, containers := s.registry.all()
	for _, p := range pods {
		if p.unsettled(phases, fresh) {
			checks = append(checks, func() { s.checkPodNow(p) })
		}
		// A daemon may get to a dead predecessor's start only after we have looked, so the next pass looks again.
		s.endAbandonedExecs(p, fresh)
	}
	for _, c := range containers {
		if c.unsettled(phases, fresh) && c.queued.CompareAndSwap(false, true) {
			checks = append(checks, func() { s.checkQueued(c) })
		}
	}
	runWhileMoving(checks)
	return ctx.Err()
}

// runWhileMoving starts every job, a few at a time. Stuck jobs give up their places, and are not waited for.
// More then run at once, so that the many containers of one frozen shim hold up the rest only briefly.
func runWhileMoving(jobs []func()) {
	done := make(chan struct{}, len(jobs))
	for running, places := 0, checksAtOnce; running > 0 || len(jobs) > 0; {
		for ; running < places && len(jobs) > 0; running, jobs = running+1, jobs[1:] {
			go func(job func()) {
				job()
				done <- struct{}{}
			}(jobs[0])
		}
		select {
		case <-done:
			running--
		case <-time.After(stuckAfter):
			running, places = 0, 4*places
		}
	}
}

func (c *container) unsettled(phases map[string]backend.Phase, fresh bool) bool {
	v := c.view.Load()
	if c.abandoned.Load() || c.unsaved.Load() || v.GetRemoving() || v.GetPendingResources() != nil || v.GetLogUnfinished() {
		return true
	}
	phase, present := phases[v.GetId()]
	switch v.GetPhase() {
	case statev1.Container_CREATING:
		return false
	case statev1.Container_CREATED:
		return !present || phase != backend.Created
	case statev1.Container_RUNNING:
		return phase != backend.Running || c.follower.Load() == nil || fresh
	case statev1.Container_EXITED:
		return phase == backend.Running || phase == backend.Exited && !c.released.Load()
	}
	return true
}

func (p *pod) unsettled(phases map[string]backend.Phase, fresh bool) bool {
	v := p.view.Load()
	switch v.GetPhase() {
	case statev1.Pod_CREATING:
		return p.abandoned.Load()
	case statev1.Pod_STOPPED:
		return p.unsaved.Load()
	case statev1.Pod_READY:
		pauseInDoubt := v.GetPausePid() != 0 && (fresh || phases[v.GetPauseId()] != backend.Running)
		return pauseInDoubt || p.unsaved.Load() || !network.Pinned(v.paths())
	}
	return true
}

// checkPodSoon checks a pod off the caller's goroutine.
func (s *Service) checkPodSoon(p *pod) { go s.checkPodNow(p) }

func (s *Service) checkPodNow(p *pod) {
	s.background(func(ctx context.Context) {
		err := s.checkPod(ctx, p)
		if err != nil && ctx.Err() == nil && !errors.Is(err, errclass.Unavailable) {
			p.log().WithError(err).Warn("Will check the pod again")
		}
	})
}

// checkPod notices a pod that has broken, and finishes what a crash or a failure cut short. A healthy
// pod is not locked, so its containers start undisturbed.
func (s *Service) checkPod(ctx context.Context, p *pod) error {
	var fault string
	if v := p.view.Load(); v.GetPhase() == statev1.Pod_READY {
		var err error
		if fault, err = s.faultOf(ctx, v); err != nil || fault == "" && !p.unsaved.Load() {
			return err
		}
	}
	// One waiter is enough, however many checks a stuck pod gets.
	if !p.settling.CompareAndSwap(false, true) {
		s.reconcileSoon()
		return nil
	}
	defer p.settling.Store(false)
	return p.lock.exclusive(ctx, func() error { return s.settlePod(ctx, p, fault) })
}

// faultOf says what a ready pod has lost. Nothing that it looks for can come back.
func (s *Service) faultOf(ctx context.Context, v *podView) (string, error) {
	if !network.Pinned(v.paths()) {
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
		return "its pause container has ended", nil
	}
	return "", nil
}

func (s *Service) settlePod(ctx context.Context, p *pod, fault string) error {
	if p.gone.Load() {
		return nil
	}
	if fault != "" && p.view.Load().GetPhase() == statev1.Pod_READY {
		s.notePod(p, func(r *statev1.Pod) { r.Phase = statev1.Pod_BROKEN })
		s.emit(p, p.view.Load().GetId(), runtimeapi.ContainerEventType_CONTAINER_STOPPED_EVENT)
		p.log().Warn("Pod is not ready: " + fault)
	} else if p.unsaved.Load() {
		s.notePod(p, func(*statev1.Pod) {})
	}
	switch phase := p.view.Load().GetPhase(); {
	case p.abandoned.Load(), phase == statev1.Pod_REMOVING:
		return s.removePod(ctx, p)
	case phase == statev1.Pod_STOPPING, phase == statev1.Pod_STOPPED:
		return s.stopPod(ctx, p)
	case phase == statev1.Pod_BROKEN && !slices.ContainsFunc(s.registry.containersOf(p), func(c *container) bool { return c.view.Load().live() }):
		// Nothing uses its address any more. While something does, ending it is kubelet's decision.
		return s.stopPod(ctx, p)
	}
	return nil
}
