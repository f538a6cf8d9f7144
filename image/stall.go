package image

import (
	"context"
	"sync"
	"time"
)

// silence is the time since a pull last advanced.
type silence struct {
	mu    sync.Mutex
	since time.Time
	// waiting is set while the pull depends on the registry.
	waiting bool
}

// end is the pull's Progress.
func (s *silence) end(waiting bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.since, s.waiting = time.Now(), waiting
}

func (s *silence) current() (since time.Time, waiting bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.since, s.waiting
}

// awaitStall returns true once the registry has been silent for limit, and false when ctx ends.
//
// It counts steps, not the clock: a step in which this process was stopped, or in which the daemon
// was slow to answer, adds no more than any other. The daemon is asked after each, because the
// supervisor takes some seconds to notice a frozen one, and Docker's reports stop at once.
func (s *Service) awaitStall(ctx context.Context, quiet *silence, limit time.Duration) bool {
	step := min(max(limit/10, time.Millisecond), time.Second)
	var counted time.Duration
	// last is the start of the silence that is being counted, and asked is when the daemon last vouched for it.
	var last, asked time.Time
	for {
		select {
		case <-ctx.Done():
			return false
		case <-time.After(step):
		}
		since, waiting := quiet.current()
		if !since.Equal(last) {
			last, counted, asked = since, 0, since
			continue
		}
		if !waiting || s.options.Link.Err() != nil {
			continue
		}
		now := time.Now()
		held, err := s.options.Store.HeldUpPulls(ctx, asked)
		if err != nil {
			continue
		}
		if asked, counted = now, counted+step; held {
			counted = 0
		}
		if latest, _ := quiet.current(); counted >= limit && latest.Equal(since) {
			return true
		}
	}
}
