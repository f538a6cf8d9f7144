package lifecycle

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/tracing"
)

var errUnclaimed = errors.New("no caller came back for it")

// An Attempt is one run of a create. It runs apart from its caller, so that a retry can join it.
type Attempt struct {
	names  *Names
	digest string
	undos  []func(context.Context)
	spans  *tracing.Stages
	// wake tells AwaitCaller that callers or noRetry changed.
	wake chan struct{}
	done chan struct{}

	// These are guarded by names.mu.
	stage   string
	callers int
	noRetry bool // The last caller cancelled, or a different request wants the name.
	undoing bool
	id      string
	err     error
}

// Stage names the slow step that comes next. A caller that times out is told of it, and a trace shows it as a span.
func (a *Attempt) Stage(stage string) {
	a.spans.Next(stage)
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
		undoing := !wanted && (a.noRetry || expired)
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

// run leaves nothing behind after an error or a panic.
func (a *Attempt) run(ctx context.Context, create func(*Attempt) (string, error)) (id string, err error) {
	defer errclass.Recover(&err) // For a panic in the undo.
	a.spans = tracing.NewStages(ctx, "preparing it")
	defer func() {
		a.spans.End(err)
		if err != nil {
			defer tracing.Span(ctx, "undoing it")(nil)
			for _, undo := range slices.Backward(a.undos) {
				undo(ctx)
			}
		}
	}()
	defer errclass.Recover(&err)
	return create(a)
}

func (a *Attempt) wakeUp() {
	select {
	case a.wake <- struct{}{}:
	default:
	}
}
