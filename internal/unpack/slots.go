package unpack

import (
	"context"
	"slices"
	"sync"
)

// slots limit the layers that are worked on at once. A pull may always have one, so that a large or stalled
// pull does not hold up a small one. A slot that comes free goes to the pull that has the fewest.
type slots struct {
	limit int

	mu      sync.Mutex
	used    int
	waiting []*slot
}

// A share counts one pull's slots.
type share struct{ used int }

// A slot belongs to one goroutine at a time.
type slot struct {
	all   *slots
	share *share
	held  bool
	// granted is closed when a wait is over.
	granted chan struct{}
}

func (s *slots) newSlot(of *share) *slot { return &slot{all: s, share: of} }

// acquire does nothing if the slot is held.
func (s *slot) acquire(ctx context.Context) error {
	s.all.mu.Lock()
	if !s.held {
		s.granted = make(chan struct{})
		s.all.waiting = append(s.all.waiting, s)
		s.all.grant()
	}
	s.all.mu.Unlock()
	select {
	case <-s.granted:
	case <-ctx.Done():
	}
	if err := ctx.Err(); err != nil {
		s.release()
		return err
	}
	return nil
}

// release does nothing if the slot is neither held nor waited for.
func (s *slot) release() {
	s.all.mu.Lock()
	defer s.all.mu.Unlock()
	s.all.waiting = slices.DeleteFunc(s.all.waiting, func(other *slot) bool { return other == s })
	if s.held {
		s.held = false
		s.all.used--
		s.share.used--
		s.all.grant()
	}
}

func (s *slots) grant() {
	for len(s.waiting) > 0 {
		next := slices.MinFunc(s.waiting, func(a, b *slot) int { return a.share.used - b.share.used })
		if next.share.used > 0 && s.used >= s.limit {
			return
		}
		s.waiting = slices.DeleteFunc(s.waiting, func(other *slot) bool { return other == next })
		next.held = true
		s.used++
		next.share.used++
		close(next.granted)
	}
}
