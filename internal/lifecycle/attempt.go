package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"time"

	"github.com/sirupsen/logrus"
)

var errUnclaimed = errors.New("no caller came back for it")

// An Attempt is one run of a create. It runs apart from its caller, so that a retry can join it.
type Attempt struct {
	names  *Names
	digest string
	undos  []func(context.Context)
	// wake tells AwaitCaller that callers or deserted changed.
	wake chan struct{}
	done chan struct{}

	// These are guarded by names.mu.
	stage    string
	callers  int
	deserted bool // No retry is expected.
	undoing  bool
	id       string
	err      error
}

// Stage names the slow step that comes next. A caller that times out is told of it.
func (a *Attempt) Stage(stage string) {
	a.names.mu.Lock()
	defer a.names.mu.Unlock()
	a.stage = stage
}

// OnFailure adds a step to the undo. If the create fails, the steps run, last first, before any caller hears of it.
func (a *Attempt) OnFailure(undo func(context.Context)) { a.undos = append(a.undos, undo) }

// AwaitCaller comes before the commit. It returns nil once a caller is there to take the ID, and an
// error if none comes: an object whose ID no one has would never be removed.
func (a *Attempt) AwaitCaller() error {
	patience := time.NewTimer(a.names.patience)
	defer patience.Stop()
	for expired := false; ; {
		a.names.mu.Lock()
		wanted := a.callers > 0
		undoing := !wanted && (a.deserted || expired)
		if a.undoing = undoing; undoing {
			a.stage = "being undone"
		}
		a.names.mu.Unlock()
		switch {
		case wanted:
			return nil
		case undoing:
			return errUnclaimed
		}
		select {
		case <-a.wake:
		case <-patience.C:
			expired = true
		}
	}
}

// run leaves nothing behind after an error.
func (a *Attempt) run(ctx context.Context, create func(*Attempt) (string, error)) (id string, err error) {
	err = withoutPanic(func() (err error) {
		id, err = create(a)
		return err
	})
	if err == nil {
		return id, nil
	}
	for _, undo := range slices.Backward(a.undos) {
		_ = withoutPanic(func() error { // It logs a panic, and the create's error says more.
			undo(ctx)
			return nil
		})
	}
	return "", err
}

// withoutPanic keeps a bug in one create from ending the server. gRPC's recovery does not reach this goroutine.
func withoutPanic(work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			logrus.Errorf("panic: %v\n%s", cause, debug.Stack())
			err = fmt.Errorf("criserver has a bug, see its log: %v", cause)
		}
	}()
	return work()
}

func (a *Attempt) poke() {
	select {
	case a.wake <- struct{}{}:
	default:
	}
}
