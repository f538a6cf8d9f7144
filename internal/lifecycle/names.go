package lifecycle

import (
	"context"
	"fmt"
	"runtime/debug"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/errclass"
)

// deadlineMargin is how near its deadline a caller is taken to have timed out. A reply sent
// later may not arrive, and an error sent then still does.
const deadlineMargin = 50 * time.Millisecond

// Build makes an object, calling stage before each slow step. After an error it has left nothing.
type Build func(stage func(string)) (Built, error)

// Built is an object that no caller has seen.
type Built struct {
	// Commit shows the object and returns its ID.
	Commit func() (string, error)
	// Undo removes it. It also follows a failed Commit.
	Undo func()
}

// Names holds the names of one kind of object.
type Names struct {
	patience time.Duration

	mu      sync.Mutex
	owners  map[string]*owner
	pending map[string]*attempt
}

type owner struct {
	id, digest string
	// delivered is set once a caller surely has the ID. A repeat is then a true duplicate.
	delivered bool
}

type attempt struct {
	digest string
	// wake tells the attempt's goroutine that callers or deserted changed.
	wake chan struct{}
	done chan struct{}

	// These are guarded by Names.mu.
	stage    string
	callers  int
	deserted bool // No retry is expected.
	undoing  bool
	id       string
	err      error
}

// NewNames returns a table whose finished attempts wait this long for a timed-out caller to retry.
func NewNames(patience time.Duration) *Names {
	return &Names{patience: patience, owners: map[string]*owner{}, pending: map[string]*attempt{}}
}

// Restore gives a name to an object from an earlier run. One that was never used may be adopted,
// since that run may have died before its reply.
func (t *Names) Restore(name, id, digest string, used bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.owners[name] = &owner{id: id, digest: digest, delivered: used}
}

// Used ends the adoption of the object: someone has its ID.
func (t *Names) Used(name, id string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if held := t.owners[name]; held != nil && held.id == id {
		held.delivered = true
	}
}

// Release frees a name, if that object has it.
func (t *Names) Release(name, id string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if held := t.owners[name]; held != nil && held.id == id {
		delete(t.owners, name)
	}
}

// Create returns the ID of the object with this name, building it unless an attempt with the same
// digest is under way or was never delivered.
func (t *Names) Create(ctx context.Context, name, digest string, build Build) (string, error) {
	for {
		t.mu.Lock()
		if held := t.owners[name]; held != nil {
			defer t.mu.Unlock()
			if held.delivered || held.digest != digest {
				return "", errclass.Exists.Errorf("%s already exists with ID %s (remove it, or raise metadata.attempt)", name, held.id)
			}
			held.delivered = listening(ctx)
			return held.id, nil
		}
		a := t.pending[name]
		if a == nil {
			a = &attempt{digest: digest, stage: "starting", wake: make(chan struct{}, 1), done: make(chan struct{})}
			t.pending[name] = a
			go t.run(name, a, build)
		}
		joined := a.digest == digest && !a.undoing
		switch {
		case joined:
			a.callers++
			a.deserted = false
		case a.callers > 0 && !a.undoing:
			t.mu.Unlock()
			return "", errclass.Exists.Errorf("%s is being created by a different request", name)
		default:
			a.deserted = true
		}
		a.poke()
		t.mu.Unlock()

		if err := t.await(ctx, name, a, joined); err != nil {
			return "", err
		}
		if joined {
			if a.err == nil && listening(ctx) {
				t.Used(name, a.id)
			}
			return a.id, a.err
		}
	}
}

func (t *Names) await(ctx context.Context, name string, a *attempt, joined bool) error {
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) > 2*deadlineMargin {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(-deadlineMargin))
		defer cancel()
	}
	select {
	case <-a.done:
		return nil
	case <-ctx.Done():
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if joined {
		a.callers--
		a.deserted = !nearDeadline(ctx)
		a.poke()
	}
	return fmt.Errorf("%s is still %s (a retry joins this attempt): %w", name, a.stage, ctx.Err())
}

func (t *Names) run(name string, a *attempt, build Build) {
	var id string
	var err error
	defer func() {
		if cause := recover(); cause != nil {
			logrus.Errorf("panic: %v\n%s", cause, debug.Stack())
			err = fmt.Errorf("criserver has a bug, see its log: %v", cause)
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		a.id, a.err = id, err
		delete(t.pending, name)
		if id != "" {
			t.owners[name] = &owner{id: id, digest: a.digest}
		}
		close(a.done)
	}()

	built, err := build(func(stage string) {
		t.mu.Lock()
		defer t.mu.Unlock()
		a.stage = stage
	})
	if err != nil {
		return
	}
	if t.wanted(a) {
		if id, err = built.Commit(); err == nil {
			return
		}
	}
	built.Undo()
}

// wanted waits for a caller, and reports whether one came.
func (t *Names) wanted(a *attempt) bool {
	patience := time.NewTimer(t.patience)
	defer patience.Stop()
	for expired := false; ; {
		t.mu.Lock()
		wanted := a.callers > 0
		undoing := !wanted && (a.deserted || expired)
		if a.undoing = undoing; undoing {
			a.stage = "being undone"
		}
		t.mu.Unlock()
		if wanted || undoing {
			return wanted
		}
		select {
		case <-a.wake:
		case <-patience.C:
			expired = true
		}
	}
}

func (a *attempt) poke() {
	select {
	case a.wake <- struct{}{}:
	default:
	}
}

// listening reports whether a reply sent now will reach the caller.
func listening(ctx context.Context) bool { return ctx.Err() == nil && !nearDeadline(ctx) }

func nearDeadline(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ok && time.Until(deadline) < deadlineMargin
}
