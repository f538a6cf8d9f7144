package runtime

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/proto/statev1"
)

// A late pause container serves only kubelet's cAdvisor, which reads a pod's network through the process
// of a container labelled as a sandbox (container/containerd/handler.go in cAdvisor). The pod does not
// depend on it. So it starts once the pod runs, and if it fails or ends, it is only tried again.

const (
	// latePauseLimit interrupts a start that hangs. In containerd 1.6 the pod's shim answers nothing else during
	// a create, which holds the lock that every request takes (Create in runtime/v2/runc/task/service.go).
	latePauseLimit = 30 * time.Second
	// The wait after a failure doubles between these two.
	firstPauseRetry   = 10 * time.Second
	longestPauseRetry = 5 * time.Minute
)

// latePause is what memory holds of one pod's late pause container.
type latePause struct {
	// queued is set while a goroutine waits for its turn, or takes it.
	queued atomic.Bool
	// start is set while the daemon is being asked for the container.
	start atomic.Pointer[latePauseStart]

	mu       sync.Mutex
	backoff  time.Duration
	failedAt time.Time
}

type latePauseStart struct {
	began  time.Time
	cancel context.CancelFunc
}

func (l *latePause) due() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Since(l.failedAt) >= l.backoff
}

// failed puts off the next try, and reports whether this failure is the first of a series.
func (l *latePause) failed() (first bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if first = time.Since(l.failedAt) > time.Hour; first {
		l.backoff = 0
	}
	l.backoff, l.failedAt = min(max(2*l.backoff, firstPauseRetry), longestPauseRetry), time.Now()
	return first
}

func (p *pod) latePauseFailed(err error) {
	if p.latePause.failed() {
		p.Log().WithError(err).Warn("kubelet has no network figures for this pod until its pause container runs, which will be tried again")
	}
}

// wantsLatePause is false beside containerd's CRI plugin, where the label that cAdvisor needs cannot be set.
func (s *Service) wantsLatePause(p *pod) bool {
	return s.options.LatePause && p.ready() == nil && p.View().GetPausePid() == 0 && !s.daemon.Facts().PluginOn &&
		slices.ContainsFunc(p.containers(), func(c *container) bool { return c.View().running() && !c.askedToStop.Load() })
}

// queueLatePause does not wait. Each start of a container calls it, and so does each reconcile.
func (s *Service) queueLatePause(p *pod) {
	if !s.wantsLatePause(p) || !p.latePause.due() || !p.latePause.queued.CompareAndSwap(false, true) {
		return
	}
	go func() {
		defer p.latePause.queued.Store(false)
		s.runner.Background(func(ctx context.Context) {
			s.starts.inLull(ctx, func() bool { return s.wantsLatePause(p) }, func() {
				// The daemon's absence is no failure of this pod's, and nor is what a stop interrupted.
				if err := s.addLatePause(ctx, p); err != nil && s.daemon.Err() == nil && p.ready() == nil {
					p.latePauseFailed(err)
				}
			})
		})
	}()
}

// addLatePause holds the pod's lock only to change its record. A writer that waited for that lock behind
// a slow daemon would hold up every create and start in the pod.
func (s *Service) addLatePause(ctx context.Context, p *pod) error {
	inPod, err := s.podForSpec(p.View(), true)
	if err != nil {
		return err
	}
	request, err := s.resolver.LatePause(ctx, inPod)
	if err != nil {
		return err
	}
	unlockPod, unlockPause, err := p.lockPause(ctx)
	if err != nil {
		return err
	}
	wanted, triedBefore := s.wantsLatePause(p), p.View().GetHasPause()
	if wanted {
		err = s.pods.Intend(p, func(r *statev1.Pod) { r.HasPause, r.PauseOptional = true, true })
	}
	unlockPod()
	if !wanted || err != nil {
		unlockPause()
		return err
	}
	pause, err := s.runLatePause(ctx, p, request, triedBefore)
	unlockPause()
	if err != nil {
		return err
	}
	if s.recordLatePause(ctx, p, 0, pause) {
		s.checkPod(p) // An event of its death found no process in the record until now.
	}
	return nil
}

// runLatePause needs pauseLock. After a failure the record still names the container, since a request can
// land after its caller has given up. The next try, or the pod's stop, removes what there is.
func (s *Service) runLatePause(ctx context.Context, p *pod, request *backend.Pause, triedBefore bool) (pauseProcess, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	p.latePause.start.Store(&latePauseStart{time.Now(), cancel})
	defer p.latePause.start.Store(nil)
	defer s.interruptLatePause(ctx, p, latePauseLimit)()

	v := p.View()
	if triedBefore {
		if err := s.destroyPause(ctx, v); err != nil {
			return pauseProcess{}, err
		}
	}
	pause, err := s.runPause(ctx, v, request, nil)
	if err != nil {
		return pauseProcess{}, errors.Join(err, s.destroyPause(ctx, v))
	}
	return pause, nil
}

// recordLatePause replaces the process that had this PID, unless the pod has meanwhile stopped, or come to
// depend on its pause container.
func (s *Service) recordLatePause(ctx context.Context, p *pod, oldPID int64, pause pauseProcess) (recorded bool) {
	unlockPod, unlockPause, err := p.lockPause(ctx)
	if err != nil {
		return false
	}
	defer unlockPod()
	defer unlockPause()
	if v := p.View(); p.ready() != nil || !v.GetPauseOptional() || v.GetPausePid() != oldPID {
		return false
	}
	s.pods.Record(p, pause.record)
	return true
}

// forgetLatePause is for a late pause container that has ended. v is the view that named it.
func (s *Service) forgetLatePause(ctx context.Context, p *pod, v *podView) {
	if s.recordLatePause(ctx, p, v.GetPausePid(), pauseProcess{}) {
		p.latePauseFailed(errors.New(pauseEnded))
	}
}

// interruptLatePause interrupts a start of the pod's late pause container, from the end of the grace period until done is called.
// A start can begin at any time during a long stop, so its own age counts too.
func (s *Service) interruptLatePause(ctx context.Context, p *pod, grace time.Duration) (done func()) {
	return keepAborting(ctx, grace, func(ctx context.Context, giveUp bool) {
		start := p.latePause.start.Load()
		if start == nil {
			return
		}
		if overdue := time.Since(start.began) - max(grace, interruptAfter); overdue >= 0 {
			s.backend.AbortStart(ctx, s.pauseRef(p.View()))
			if giveUp && overdue >= abortRounds*abortEvery {
				start.cancel()
			}
		}
	})
}
