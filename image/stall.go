package image

import (
	"context"
	"sync"
	"time"
)

// lastProgress is when a pull last advanced.
type lastProgress struct {
	mu    sync.Mutex
	since time.Time
	// waiting is set while the pull depends on the registry.
	waiting bool
}

// report is the pull's Progress callback.
func (s *lastProgress) report(waiting bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.since, s.waiting = time.Now(), waiting
}

func (s *lastProgress) current() (since time.Time, waiting bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.since, s.waiting
}

// awaitStall returns true once the registry has been silent for limit, and false when ctx ends.
//
// It adds up short steps instead of reading the clock, so time in which this process was stopped, or
// the daemon was slow, is not blamed on the registry. After each step it asks the daemon whether that
// has held pulls up. A frozen Docker stops its progress reports at once, but the supervisor takes
// some seconds to notice, and meanwhile the silence would look like the registry's.
func (s *Service) awaitStall(ctx context.Context, progress *lastProgress, limit time.Duration) bool {
	step := min(max(limit/10, time.Millisecond), time.Second)
	var counted time.Duration
	// last is the start of the silence that is being counted, and asked is when the daemon last answered.
	var last, asked time.Time
	for {
		select {
		case <-ctx.Done():
			return false
		case <-time.After(step):
		}
		since, waiting := progress.current()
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
		if latest, _ := progress.current(); counted >= limit && latest.Equal(since) {
			return true
		}
	}
}
