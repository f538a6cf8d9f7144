package lifecycle

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/criserver/criserver/internal/errclass"
)

// deadlineMargin is how near its deadline a caller is taken to have timed out. A reply sent
// later may not arrive, and an error sent then still does.
const deadlineMargin = 50 * time.Millisecond

// Names gives each name to one object, and lets the retry of a timed-out create join or adopt the first attempt.
type Names struct {
	patience time.Duration

	mu      sync.Mutex
	owners  map[string]*owner
	pending map[string]*Attempt
}

type owner struct {
	id, digest string
	// delivered is set once a caller surely has the ID. A repeat is then a true duplicate.
	delivered bool
}

// NewNames returns names whose finished attempts wait this long for a timed-out caller to retry.
func NewNames(patience time.Duration) *Names {
	return &Names{patience: patience, owners: map[string]*owner{}, pending: map[string]*Attempt{}}
}

// Restore gives a name to an object from an earlier run. One that was never used may be adopted,
// since that run may have died before its reply.
func (n *Names) Restore(name, id, digest string, used bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.owners[name] = &owner{id: id, digest: digest, delivered: used}
}

// Used ends the adoption of the object: someone has its ID.
func (n *Names) Used(name, id string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if held := n.owners[name]; held != nil && held.id == id {
		held.delivered = true
	}
}

// Release frees a name, if that object has it.
func (n *Names) Release(name, id string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if held := n.owners[name]; held != nil && held.id == id {
		delete(n.owners, name)
	}
}

// Create returns the ID of the object with this name, running create unless an attempt with the same
// digest is under way or was never delivered.
func (n *Names) Create(ctx context.Context, name, digest string, create func(*Attempt) (string, error)) (string, error) {
	for {
		n.mu.Lock()
		if held := n.owners[name]; held != nil {
			defer n.mu.Unlock()
			if held.delivered || held.digest != digest {
				return "", errclass.Exists.Errorf("%s already exists with ID %s (remove it, or raise metadata.attempt)", name, held.id)
			}
			held.delivered = listening(ctx)
			return held.id, nil
		}
		a := n.pending[name]
		if a == nil {
			a = &Attempt{names: n, digest: digest, stage: "starting", wake: make(chan struct{}, 1), done: make(chan struct{})}
			n.pending[name] = a
			go n.run(ctx, name, a, create)
		}
		joined := a.digest == digest && !a.undoing
		switch {
		case joined:
			a.callers++
			a.noRetry = false
		case a.callers > 0 && !a.undoing:
			n.mu.Unlock()
			return "", errclass.Exists.Errorf("%s is being created by a different request", name)
		default:
			a.noRetry = true
		}
		a.wakeUp()
		n.mu.Unlock()

		if err := n.await(ctx, name, a, joined); err != nil {
			return "", err
		}
		if joined {
			if a.err == nil && listening(ctx) {
				n.Used(name, a.id)
			}
			return a.id, a.err
		}
	}
}

func (n *Names) await(ctx context.Context, name string, a *Attempt, joined bool) error {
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
	n.mu.Lock()
	defer n.mu.Unlock()
	if joined {
		a.callers--
		a.noRetry = !nearDeadline(ctx)
		a.wakeUp()
	}
	return fmt.Errorf("%s is still %s (a retry joins this attempt): %w", name, a.stage, ctx.Err())
}

func (n *Names) run(ctx context.Context, name string, a *Attempt, create func(*Attempt) (string, error)) {
	id, err := a.run(ctx, create)
	n.mu.Lock()
	defer n.mu.Unlock()
	a.id, a.err = id, err
	delete(n.pending, name)
	if err == nil {
		n.owners[name] = &owner{id: id, digest: a.digest}
	}
	close(a.done)
}

// listening reports whether a reply sent now will reach the caller.
func listening(ctx context.Context) bool { return ctx.Err() == nil && !nearDeadline(ctx) }

func nearDeadline(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ok && time.Until(deadline) < deadlineMargin
}
