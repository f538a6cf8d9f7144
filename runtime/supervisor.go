package runtime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sirupsen/logrus"
)

const (
	reconnectEvery = 250 * time.Millisecond
	pingEvery      = time.Second
	// stalledAfter is for how many of those intervals a ping may go unanswered before new calls are turned away.
	stalledAfter = 5
	// supervisorLimit bounds each of the supervisor's other requests.
	supervisorLimit = time.Minute
	// reconcileEvery makes up for dropped events, and retries cleanups that failed.
	reconcileEvery = 30 * time.Second
	// reconcileAgainAfter is the delay while something is known to be unsettled.
	reconcileAgainAfter = 2 * time.Second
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
			s.daemon.Down(errShuttingDown)
			return nil
		}
		if _, gone := errors.AsType[goneError](err); gone {
			s.daemon.Down(err)
		} else {
			// Each call has connections or streams of its own, which may well be healthy.
			s.daemon.Stall(err)
		}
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

// goneError is a failure to connect that is no timeout. Only that shows that the daemon is gone.
type goneError struct{ error }

func (e goneError) Unwrap() error { return e.error }

// supervise lasts as long as one connection, and returns why it ended.
func (s *Service) supervise(ctx context.Context) (served bool, err error) {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	if err := s.connect(ctx); err != nil {
		return false, err
	}
	defer s.runner.Serve(ctx)()
	lost, err := s.backend.Watch(ctx, s.onEvent)
	if err != nil {
		return false, fmt.Errorf("subscribe to events: %w", err)
	}
	go func() { end(fmt.Errorf("its event stream ended: %w", <-lost)) }()

	if err := s.awaitCRIDockerd(ctx); err != nil {
		return false, err
	}
	if err := errors.Join(s.reconcile(ctx, true), s.lookForOtherPods(ctx)); err != nil {
		return false, err
	}
	if err := s.plugins.Start(); err != nil {
		return false, err
	}
	s.daemon.Up()
	s.options.Metrics.DaemonConnected(true)
	logrus.WithField("version", s.daemon.Facts().Version).Infof("Connected to %s", s.traits.Name)

	// These run in the background, because this function must return as soon as the connection drops:
	// until then, lists are answered from a memory that no event keeps true.
	go s.collectAddresses(ctx)
	go s.keepReconciling(ctx)
	return true, s.watchHealth(ctx)
}

func (s *Service) connect(ctx context.Context) error {
	unlock, err := s.connecting.Exclusive(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	ctx, cancel := context.WithTimeout(ctx, supervisorLimit)
	defer cancel()
	facts, err := s.backend.Connect(ctx)
	if err != nil && ctx.Err() == nil {
		return goneError{err}
	}
	if err != nil {
		return err
	}
	return s.learn(facts)
}

// onEvent takes an event, which only says where to look.
func (s *Service) onEvent(id string) {
	if c := s.containers.ByID(id); c != nil {
		s.containers.CheckSoon(c)
	}
	if p := s.pods.ByID(id); p != nil { // A pause container has its pod's ID.
		go s.checkPod(p)
	}
}

// watchHealth pings the daemon until a ping fails or ctx ends.
func (s *Service) watchHealth(ctx context.Context) error {
	tick := time.NewTicker(pingEvery)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-tick.C:
		}
		if err := s.ping(ctx, tick.C); err != nil {
			return cmp.Or(context.Cause(ctx), fmt.Errorf("a ping failed: %w", err))
		}
	}
}

// ping waits for the answer however long it takes, and turns new calls away while it is overdue. It counts
// ticks and not time, so that a spell in which we were not running is not blamed on the daemon.
func (s *Service) ping(ctx context.Context, tick <-chan time.Time) error {
	answered := make(chan error, 1)
	go func() { answered <- s.backend.Ping(ctx) }()
	for range stalledAfter {
		select {
		case err := <-answered:
			return err
		case <-tick:
		}
	}
	s.daemon.Stall(errors.New("it is slow to answer a ping, so new calls are turned away"))
	s.options.Metrics.DaemonConnected(false)
	logrus.Warnf("Turning new calls away until %s answers a ping; calls under way go on", s.traits.Name)
	if err := <-answered; err != nil {
		return err
	}
	s.daemon.Up()
	s.options.Metrics.DaemonConnected(true)
	logrus.Infof("Serving again: %s has answered", s.traits.Name)
	s.runner.RetrySoon()
	return nil
}

func (s *Service) keepReconciling(ctx context.Context) {
	// A request that the server sent before it crashed may land after our first list, so the second comes early.
	delay := reconcileAgainAfter
	next := time.NewTimer(delay)
	defer next.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.runner.Retries():
			if delay > reconcileAgainAfter {
				delay = reconcileAgainAfter
				next.Reset(delay)
			}
			continue
		case <-next.C:
		}
		if err := errors.Join(s.reconcile(ctx, false), s.lookForOtherPods(ctx)); err != nil && ctx.Err() == nil {
			logrus.WithError(err).Warnf("Could not list what %s has", s.traits.Name)
		}
		if s.daemon.Facts().Incomplete {
			_ = s.connect(ctx) // The next round tries again.
		}
		delay = min(2*delay, reconcileEvery)
		if s.Ready() != nil {
			delay = reconcileAgainAfter
		}
		next.Reset(delay)
	}
}
