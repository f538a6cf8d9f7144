package runtime

import (
	"context"
	"fmt"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/proto/statev1"
)

const (
	// checksAtOnce keeps a reconcile from swamping a daemon that has just come back.
	checksAtOnce = 8
	// stuckAfter is how long a reconcile waits with no check finishing. Those left go on by themselves.
	stuckAfter = time.Second
)

// reconcile lists the daemon and checks each object that may differ from its record. The list only
// chooses what to check.
func (s *Service) reconcile(ctx context.Context, justConnected bool) error {
	unlock, err := s.reconciling.Exclusive(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if err := s.adoptPods(ctx); err != nil && !s.reconciled.Load() {
		return err
	} else if err != nil && ctx.Err() == nil {
		logrus.WithError(err).Warn("Will try again to adopt cri-dockerd's pods")
	}
	limited, cancel := context.WithTimeout(ctx, supervisorLimit)
	defer cancel()
	listed, err := s.backend.List(limited)
	if err != nil {
		return fmt.Errorf("list containers: %w", err)
	}
	checks := s.adoptOrphans(limited, listed, !s.reconciled.Swap(true))

	phases := make(map[string]backend.Phase, len(listed))
	for _, item := range listed {
		phases[item.ID] = item.Phase
	}
	for _, p := range s.pods.All() {
		if s.podUnsettled(p, phases, justConnected) {
			checks = append(checks, func() { s.checkPod(p) })
		}
		if _, listed := phases[p.Key()]; listed && p.View().GetPhase() == statev1.Pod_STOPPED && !p.View().GetAdopted() {
			checks = append(checks, func() { s.removeStrayPause(p) })
		}
		// A daemon may get to a crashed server's exec only after we have looked, so the next pass looks again.
		s.endAbandonedExecs(p, justConnected)
	}
	for _, c := range s.containers.All() {
		if c.unsettled(phases, justConnected) {
			checks = append(checks, func() { s.containers.Check(c) })
		}
	}
	runWhileMoving(checks)
	for _, p := range s.pods.All() {
		s.queueLatePause(p)
	}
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
