package runtime

import (
	"context"
	"sync"
	"time"

	"github.com/criserver/criserver/proto/statev1"
)

// A start can hang for good, in the OCI runtime or on a dead mount, while it holds the locks that a
// stop needs. So a stop that is kept waiting interrupts it. These times only spare a healthy start:
// whenever the interruption comes, the stop goes on to ask the daemon what became of the process.
const (
	interruptAfter = 2 * time.Second
	// abortEvery repeats the abort, since the daemon may have yet to run the OCI runtime.
	abortEvery = 250 * time.Millisecond
	// abortRounds is how many aborts come before we stop waiting for the daemon's answer. An answer is
	// better, because the daemon has then finished cleaning up.
	abortRounds = 20
)

// interruptibles holds the creates and starts that are under way in one pod.
type interruptibles struct {
	mu      sync.Mutex
	cancels map[*container]context.CancelFunc
}

// interruptible returns a context that a stop can end. The caller holds the container's lock until it calls done.
func (c *container) interruptible(ctx context.Context) (_ context.Context, done func()) {
	ctx, cancel := context.WithCancel(ctx)
	all := &c.pod.underWay
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.cancels == nil {
		all.cancels = map[*container]context.CancelFunc{}
	}
	all.cancels[c] = cancel
	return ctx, func() {
		all.mu.Lock()
		defer all.mu.Unlock()
		delete(all.cancels, c)
		cancel()
	}
}

func (all *interruptibles) cancel(chosen func(*container) bool) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for c, cancel := range all.cancels {
		if chosen(c) {
			cancel()
		}
	}
}

// interruptContainer interrupts the container's start, from the end of the grace period until done is called.
func (s *Service) interruptContainer(ctx context.Context, c *container, grace time.Duration) (done func()) {
	return keepAborting(ctx, grace, func(ctx context.Context, giveUp bool) {
		s.abortStart(ctx, c)
		c.pod.underWay.cancel(func(other *container) bool { return giveUp && other == c })
	})
}

// interruptPod interrupts every create and start in the pod, until done is called.
func (s *Service) interruptPod(ctx context.Context, p *pod) (done func()) {
	return keepAborting(ctx, 0, func(ctx context.Context, giveUp bool) {
		for _, c := range p.containers() {
			s.abortStart(ctx, c)
		}
		if v := p.View(); v.GetHasPause() && v.GetPausePid() == 0 {
			s.backend.AbortStart(ctx, s.pauseRef(v))
		}
		p.underWay.cancel(func(*container) bool { return giveUp })
	})
}

// interruptExecs kills the OCI runtime wherever it hangs in starting a command in a container that is being
// killed. The shim reports no exit until those runs end (handleInitExit in containerd's
// cmd/containerd-shim-runc-v2/task/service.go).
func (s *Service) interruptExecs(ctx context.Context, c *container) (done func()) {
	return keepAborting(ctx, 0, func(context.Context, bool) {
		if err := s.system.killRuntimeExecs(c.View().GetId()); err != nil {
			c.Log().WithError(err).Warn("The OCI runtime was not killed")
		}
	})
}

// abortStart includes a container that we take for created, since a crashed server's start can land late.
func (s *Service) abortStart(ctx context.Context, c *container) {
	if phase := c.View().GetPhase(); phase == statev1.Container_STARTING || phase == statev1.Container_CREATED {
		c.interrupted.Store(true)
		c.markKilled()
		s.backend.AbortStart(ctx, s.ref(c))
	}
}

func keepAborting(ctx context.Context, grace time.Duration, abort func(ctx context.Context, giveUp bool)) (done func()) {
	ctx, cancel := context.WithCancel(ctx)
	first := time.AfterFunc(max(grace, interruptAfter), func() {
		for round := 0; ctx.Err() == nil; round++ {
			abort(ctx, round >= abortRounds)
			time.Sleep(abortEvery)
		}
	})
	return func() {
		first.Stop()
		cancel()
	}
}
