// Package link tells every caller, from memory, whether the daemon is there and what is known of it.
package link

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// Link is the state of the connection to one daemon. Only the supervisor changes it.
type Link struct {
	name    string
	facts   atomic.Pointer[backend.Facts]
	session atomic.Pointer[session]
}

// A session lasts as long as one connection. Its cause is the reason why the daemon is away.
type session struct {
	ctx context.Context
	end context.CancelCauseFunc
}

// New returns a link that is down.
func New(traits backend.Traits) *Link {
	l := &Link{name: traits.Name}
	l.SetFacts(&backend.Facts{ImageDir: traits.DataDir, LayerDir: traits.DataDir})
	l.Down(errors.New("not connected yet"))
	return l
}

// Facts returns the daemon's last known facts, which may be from an earlier run. It is never nil.
func (l *Link) Facts() *backend.Facts { return l.facts.Load() }

// SetFacts replaces the facts.
func (l *Link) SetFacts(facts *backend.Facts) { l.facts.Store(facts) }

// Up opens the link.
func (l *Link) Up() {
	ctx, end := context.WithCancelCause(context.Background())
	l.session.Store(&session{ctx, end})
}

// Down closes the link and ends every guarded call.
func (l *Link) Down(reason error) {
	cause := errclass.Unavailable.Errorf("%s is unavailable: %w", l.name, reason)
	ctx, end := context.WithCancelCause(context.Background())
	end(cause)
	if previous := l.session.Swap(&session{ctx, end}); previous != nil {
		previous.end(cause)
	}
}

// Err returns nil while the link is up, and otherwise an Unavailable error with the reason.
func (l *Link) Err() error { return context.Cause(l.session.Load().ctx) }

// Guard runs work that needs the daemon. If the daemon is away, or goes away meanwhile, the work's
// context ends and the error is Unavailable, so that a frozen daemon holds no caller.
func (l *Link) Guard(ctx context.Context, work func(context.Context) error) error {
	current := l.session.Load().ctx
	if err := context.Cause(current); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(current, cancel)()
	err := work(ctx)
	if err != nil && current.Err() != nil {
		return context.Cause(current)
	}
	return err
}
