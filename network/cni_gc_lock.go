package network

import (
	"context"
	"sync"
	"time"
)

// gcLock keeps GC apart from ADD and DEL, as CNI demands. Under a sync.RWMutex, one hung ADD and a
// waiting GC would stop every other pod. Here GC never queues, and is killed if it is in the way.
type gcLock struct {
	mu sync.Mutex
	// shared counts the ADDs and DELs that run or wait.
	shared int
	// While a GC runs, preempt kills it and finished is open.
	preempt  context.CancelCauseFunc
	finished chan struct{}
}

// lockShared is for an ADD or a DEL. It gives a running GC gcGrace to finish, kills it, and waits for its end.
func (l *gcLock) lockShared() {
	l.mu.Lock()
	l.shared++
	preempt, finished := l.preempt, l.finished
	l.mu.Unlock()
	if finished != nil {
		timer := time.AfterFunc(gcGrace, func() { preempt(errPreempted) })
		<-finished
		timer.Stop()
	}
}

func (l *gcLock) unlockShared() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.shared--
}

// runExclusive runs a GC's work, or returns errPreempted at once if the lock is held.
func (l *gcLock) runExclusive(ctx context.Context, work func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	l.mu.Lock()
	if l.shared > 0 || l.finished != nil {
		l.mu.Unlock()
		return errPreempted
	}
	l.preempt, l.finished = cancel, make(chan struct{})
	l.mu.Unlock()
	defer func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		close(l.finished)
		l.preempt, l.finished = nil, nil
	}()
	return work(ctx)
}
