package lifecycle

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/criserver/criserver/internal/backend/connection"
)

// unattendedLimit is how long work may run with no caller, so that a hung daemon call frees its object in the end.
const unattendedLimit = 10 * time.Minute

// A Runner runs the work that does not end with a caller.
type Runner struct {
	daemon *connection.State
	// session ends with the current connection. Unlike daemon, it is open during the first reconcile.
	session atomic.Pointer[context.Context]
	retries chan struct{}
}

// NewRunner returns a runner that does no background work until Serve.
func NewRunner(daemon *connection.State) *Runner {
	return &Runner{daemon: daemon, retries: make(chan struct{}, 1)}
}

// Detach runs work that must not stop halfway when its caller does. It still ends if the daemon goes away.
func (r *Runner) Detach(ctx context.Context, work func(context.Context) error) error {
	detached, cancel := context.WithCancel(connection.UnderWay(context.WithoutCancel(ctx)))
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		select {
		case <-detached.Done():
		case <-time.After(unattendedLimit):
			cancel()
		}
	})()
	return r.daemon.Guard(detached, work)
}

// Serve lets background work run under the context of one connection, until stop is called.
func (r *Runner) Serve(session context.Context) (stop func()) {
	r.session.Store(&session)
	return func() { r.session.Store(nil) }
}

// Background runs work that no caller waits for, on the calling goroutine, until the connection ends.
// Without a connection it does nothing, since the next reconcile makes up for it.
func (r *Runner) Background(work func(context.Context)) {
	session := r.session.Load()
	if session == nil {
		return
	}
	ctx, cancel := context.WithTimeout(*session, unattendedLimit)
	defer cancel()
	work(ctx)
}

// RetrySoon asks the supervisor for an early reconcile.
func (r *Runner) RetrySoon() {
	select {
	case r.retries <- struct{}{}:
	default:
	}
}

// Retries receives after each RetrySoon.
func (r *Runner) Retries() <-chan struct{} { return r.retries }
