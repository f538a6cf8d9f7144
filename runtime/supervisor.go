package runtime

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sirupsen/logrus"
)

const (
	reconnectEvery = 250 * time.Millisecond
	pingEvery      = time.Second
	// frozenAfter is how long a ping may go unanswered before the daemon counts as away.
	frozenAfter = 5 * time.Second
	// supervisorLimit bounds each of the supervisor's other requests.
	supervisorLimit = time.Minute
	// reconcileEvery makes up for dropped events, and retries cleanups that failed.
	reconcileEvery = 30 * time.Second
	// reconcileAgainAfter is the delay while something is known to be unsettled.
	reconcileAgainAfter = 2 * time.Second
	collectEvery        = 10 * time.Minute
	// logReasonsEvery keeps a daemon that fails in changing ways from flooding the log.
	logReasonsEvery = 30 * time.Second
)

// Run supervises the daemon until ctx ends: it connects, describes, subscribes, lists, reconciles,
// and starts again on failure.
func (s *Service) Run(ctx context.Context) error {
	defer s.plugins.Stop()
	defer s.EndStreams()
	var loggedReason string
	var loggedAt time.Time
	for {
		served, err := s.supervise(ctx)
		if ctx.Err() != nil {
			s.link.Down(errShuttingDown)
			return nil
		}
		s.link.Down(err)
		s.options.Metrics.DaemonConnected(false)
		if served || err.Error() != loggedReason && time.Since(loggedAt) > logReasonsEvery {
			logrus.WithError(err).Warnf("Waiting for %s", s.traits.Name)
			loggedReason, loggedAt = err.Error(), time.Now()
		}
		select {
		case <-ctx.Done():
		case <-time.After(reconnectEvery):
		}
	}
}

// supervise lasts as long as one connection, and returns why it ended.
func (s *Service) supervise(ctx context.Context) (served bool, err error) {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	if err := s.connect(ctx); err != nil {
		return false, err
	}
	s.session.Store(&ctx)
	defer s.session.Store(nil)
	lost, err := s.backend.Watch(ctx, s.hint)
	if err != nil {
		return false, fmt.Errorf("subscribe to events: %w", err)
	}
	go func() { end(s.watchHealth(ctx, lost)) }()

	if err := errors.Join(s.reconcile(ctx, true), s.lookForStrangers(ctx)); err != nil {
		return false, err
	}
	if err := s.plugins.Start(); err != nil {
		return false, err
	}
	s.link.Up()
	s.options.Metrics.DaemonConnected(true)
	logrus.WithField("version", s.link.Facts().Version).Infof("Connected to %s", s.traits.Name)

	// Nothing may stand between the connection's end and the link's closing, which frees the callers.
	go s.collectAddresses(ctx)
	go s.keepReconciling(ctx)
	<-ctx.Done()
	return true, context.Cause(ctx)
}

func (s *Service) connect(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, supervisorLimit)
	defer cancel()
	facts, err := s.backend.Connect(ctx)
	if err != nil {
		return err
	}
	return s.learn(facts)
}

// hint takes an event, which only says where to look.
func (s *Service) hint(id string) {
	c, p := s.registry.byDaemonID(id)
	if c != nil {
		s.checkSoon(c)
	}
	if p != nil {
		s.checkPodSoon(p)
	}
}

// watchHealth returns once the daemon has gone, or has frozen with its socket open.
func (s *Service) watchHealth(ctx context.Context, lost <-chan error) error {
	tick := time.NewTicker(pingEvery)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case err := <-lost:
			return fmt.Errorf("its event stream ended: %w", err)
		case <-tick.C:
		}
		ping, cancel := context.WithTimeout(ctx, frozenAfter)
		err := s.backend.Ping(ping)
		cancel()
		if err != nil {
			return fmt.Errorf("it does not answer a ping: %w", err)
		}
	}
}

// reconcileSoon brings the next reconcile forward.
func (s *Service) reconcileSoon() {
	select {
	case s.resync <- struct{}{}:
	default:
	}
}

func (s *Service) keepReconciling(ctx context.Context) {
	// A request that a dead predecessor sent may land after our first list, so the second comes early.
	delay := reconcileAgainAfter
	next := time.NewTimer(delay)
	defer next.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.resync:
			if delay > reconcileAgainAfter {
				delay = reconcileAgainAfter
				next.Reset(delay)
			}
			continue
		case <-next.C:
		}
		if err := errors.Join(s.reconcile(ctx, false), s.lookForStrangers(ctx)); err != nil && ctx.Err() == nil {
			logrus.WithError(err).Warnf("Could not list what %s has", s.traits.Name)
		}
		delay = min(2*delay, reconcileEvery)
		if s.Ready() != nil {
			delay = reconcileAgainAfter
		}
		next.Reset(delay)
	}
}

func (s *Service) lookForStrangers(ctx context.Context) error {
	if s.options.AllowOtherCRI {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, supervisorLimit)
	defer cancel()
	strangers, err := s.backend.Strangers(ctx)
	if err != nil {
		return fmt.Errorf("look for another CRI server's pods: %w", err)
	}
	if before := s.strangers.Swap(&strangers); len(strangers) > 0 && (before == nil || len(*before) == 0) {
		logrus.WithField("containers", strangers).Error("Not ready while another CRI server's pods are running")
	}
	return nil
}

// collectAddresses lets CNI 1.1 plugins free what no pod of ours holds, such as leases from before a power cut.
func (s *Service) collectAddresses(ctx context.Context) {
	for {
		delay := collectEvery
		if s.Ready() != nil || s.options.CNI.Ready() != nil {
			delay = reconcileAgainAfter
		} else if err := s.options.CNI.GC(ctx, s.attachedPods); err != nil && ctx.Err() == nil {
			logrus.WithError(err).Warn("CNI GC failed")
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(delay):
		}
	}
}

// attachedPods includes pods whose ADD is under way, since the intent is recorded first.
func (s *Service) attachedPods() []string {
	var ids []string
	pods, _ := s.registry.all()
	for _, p := range pods {
		if v := p.view.Load(); v.GetAttachment() != nil {
			ids = append(ids, v.GetId())
		}
	}
	return ids
}
