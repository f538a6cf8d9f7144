package runtime

import (
	"context"
	"fmt"
	"math"

	"golang.org/x/sync/semaphore"
)

// lock is a writers' lock on one object. Waiting for it ends with the caller's context, so a stuck
// operation does not pile up others behind it.
type lock struct{ held *semaphore.Weighted }

const wholeLock = math.MaxInt32

func newLock() lock { return lock{semaphore.NewWeighted(wholeLock)} }

// exclusive runs work while no one else holds the lock.
func (l lock) exclusive(ctx context.Context, work func() error) error {
	return l.hold(ctx, wholeLock, work)
}

// shared runs work beside other shared holders. Work on a container shares its pod's lock.
func (l lock) shared(ctx context.Context, work func() error) error { return l.hold(ctx, 1, work) }

func (l lock) hold(ctx context.Context, weight int64, work func() error) error {
	if err := l.held.Acquire(ctx, weight); err != nil {
		return fmt.Errorf("an earlier operation is still under way: %w", err)
	}
	defer l.held.Release(weight)
	return work()
}
