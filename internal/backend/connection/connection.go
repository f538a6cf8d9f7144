// Package connection tells every caller, from memory, whether the daemon is there and what is known of it.
//
// A connection is up, stalled or down. A stalled connection turns new calls away, and lets work under way go on:
// a daemon that is slow, or that we are connecting to again, may yet finish it. Only a connection that goes
// down ends that work.
package connection

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// State is the state of the connection to one daemon. Only the supervisor changes it.
type State struct {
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

// New returns a connection that is down.
func New(traits backend.Traits) *State {
	s := &State{name: traits.Name}
	s.SetFacts(&backend.Facts{ImageDir: traits.DataDir, LayerDir: traits.DataDir})
	s.Down(errors.New("not connected yet"))
	return s
}

// Facts returns the daemon's last known facts, which may be from an earlier run. It is never nil.
func (s *State) Facts() *backend.Facts { return s.facts.Load() }

// SetFacts replaces the facts.
func (s *State) SetFacts(facts *backend.Facts) { s.facts.Store(facts) }

// Up opens the connection. Work from before a stall goes on.
func (s *State) Up() {
	s.stalled.Store(nil)
	if s.session.Load().ctx.Err() != nil {
		ctx, end := context.WithCancelCause(context.Background())
		s.session.Store(&session{ctx, end})
	}
}

// Stall turns new calls away.
func (s *State) Stall(reason error) {
	if s.session.Load().ctx.Err() != nil {
		s.Down(reason)
		return
	}
	s.stalled.Store(new(s.unavailable(reason)))
}

// Down closes the connection and ends every guarded call.
func (s *State) Down(reason error) {
	cause := s.unavailable(reason)
	ctx, end := context.WithCancelCause(context.Background())
	end(cause)
	if previous := s.session.Swap(&session{ctx, end}); previous != nil {
		previous.end(cause)
	}
	s.stalled.Store(nil)
}

func (s *State) unavailable(reason error) error {
	return errclass.Unavailable.Errorf("%s is unavailable: %w", s.name, reason)
}

// Err returns nil while the connection is up, and otherwise an Unavailable error with the reason.
func (s *State) Err() error {
	if stalled := s.stalled.Load(); stalled != nil {
		return *stalled
	}
	return context.Cause(s.session.Load().ctx)
}

type underWayKey struct{}

// UnderWay marks the context of a call that has been let in, so that a stall refuses none of its later steps.
func UnderWay(ctx context.Context) context.Context {
	return context.WithValue(ctx, underWayKey{}, true)
}

// Guard runs work that needs the daemon. If the connection is down, or goes down meanwhile, the work's
// context ends and the error is Unavailable. A stalled connection refuses the work unless its call is under way.
func (s *State) Guard(ctx context.Context, work func(context.Context) error) error {
	current := s.session.Load().ctx
	if err := context.Cause(current); err != nil {
		return err
	}
	if stalled := s.stalled.Load(); stalled != nil && ctx.Value(underWayKey{}) == nil {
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
