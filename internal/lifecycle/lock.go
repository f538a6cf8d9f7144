package lifecycle

import (
	"context"
	"fmt"
	"math"

	"golang.org/x/sync/semaphore"
)

// Lock is a readers-writer lock for which the wait ends with the caller's context, so that calls do
// not pile up behind one that is stuck.
type Lock struct{ held *semaphore.Weighted }

const wholeLock = math.MaxInt32

// NewLock returns a lock that no one holds.
func NewLock() Lock { return Lock{semaphore.NewWeighted(wholeLock)} }

// Exclusive waits until no one else holds the lock.
func (l Lock) Exclusive(ctx context.Context) (unlock func(), err error) {
	return l.hold(ctx, wholeLock)
}

// Shared holds the lock beside other shared holders.
func (l Lock) Shared(ctx context.Context) (unlock func(), err error) { return l.hold(ctx, 1) }

func (l Lock) hold(ctx context.Context, weight int64) (unlock func(), err error) {
	if err := l.held.Acquire(ctx, weight); err != nil {
		return nil, fmt.Errorf("an earlier operation is still under way: %w", err)
	}
	return func() { l.held.Release(weight) }, nil
}
