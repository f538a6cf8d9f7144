// Package link tells every caller, from memory, whether the daemon is there and what is known of it.
//
// A link is up, stalled or down. A stalled link turns new calls away, and lets work under way go on:
// a daemon that is slow, or that we are connecting to again, may yet finish it. Only a link that goes
// down ends that work.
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
	// stalled is why new calls are turned away while the session lasts.
	stalled atomic.Pointer[error]
}

// A session lasts until the daemon is known to be gone. Its cause is the reason why the daemon is away.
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

// Up opens the link. Work from before a stall goes on.
func (l *Link) Up() {
	l.stalled.Store(nil)
	if l.session.Load().ctx.Err() != nil {
		ctx, end := context.WithCancelCause(context.Background())
		l.session.Store(&session{ctx, end})
	}
}

// Stall turns new calls away.
func (l *Link) Stall(reason error) {
	if l.session.Load().ctx.Err() != nil {
		l.Down(reason)
		return
	}
	l.stalled.Store(new(l.unavailable(reason)))
}

// Down closes the link and ends every guarded call.
func (l *Link) Down(reason error) {
	cause := l.unavailable(reason)
	ctx, end := context.WithCancelCause(context.Background())
	end(cause)
	if previous := l.session.Swap(&session{ctx, end}); previous != nil {
		previous.end(cause)
	}
	l.stalled.Store(nil)
}

func (l *Link) unavailable(reason error) error {
	return errclass.Unavailable.Errorf("%s is unavailable: %w", l.name, reason)
}

// Err returns nil while the link is up, and otherwise an Unavailable error with the reason.
func (l *Link) Err() error {
	if stalled := l.stalled.Load(); stalled != nil {
		return *stalled
	}
	return context.Cause(l.session.Load().ctx)
}

type underWayKey struct{}

// UnderWay marks the context of a call that has been let in, so that a stall refuses none of its later steps.
func UnderWay(ctx context.Context) context.Context {
	return context.WithValue(ctx, underWayKey{}, true)
}

// Guard runs work that needs the daemon. If the link is down, or goes down meanwhile, the work's
// context ends and the error is Unavailable. A stalled link refuses the work unless its call is under way.
func (l *Link) Guard(ctx context.Context, work func(context.Context) error) error {
	current := l.session.Load().ctx
	if err := context.Cause(current); err != nil {
		return err
	}
	if stalled := l.stalled.Load(); stalled != nil && ctx.Value(underWayKey{}) == nil {
		return *stalled
	}
	ctx, cancel := context.WithCancel(UnderWay(ctx))
	defer cancel()
	defer context.AfterFunc(current, cancel)()
	err := work(ctx)
	if err != nil && current.Err() != nil {
		return context.Cause(current)
	}
	return err
}
