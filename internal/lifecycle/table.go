package lifecycle

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	"google.golang.org/protobuf/proto"

	"github.com/criserver/criserver/internal/errclass"
)

// retryPatience is how long a finished create waits for its timed-out caller. kubelet retries after 10 to 15 s.
const retryPatience = 20 * time.Second

// Member is a pod or a container: a pointer to a type that embeds an [Object].
type Member[R Record, V View[R]] interface {
	Base() *Object[R, V]
	Log() *logrus.Entry
}

// Records is where one kind's records are saved.
type Records[R Record] interface {
	Save(record R) error
	// Delete removes the record with the object's other files.
	Delete(key string) error
}

// Kind is all that differs between pods and containers.
type Kind[R Record, V View[R], O Member[R, V]] struct {
	// Noun is CRI's word for the kind, as in "pod sandbox".
	Noun    string
	Records Records[R]
	ViewOf  func(record R) V
	// Commit makes a built object visible, with Intend. It takes the locks that it needs; the steps below are called with the object's.
	Commit func(ctx context.Context, o O) error
	// Settle brings a visible object in line with the daemon, and finishes a start or a stop that was cut short.
	Settle func(ctx context.Context, o O) error
	// Teardown frees all that the record names, whether or not it exists. It is repeated until it succeeds.
	Teardown func(ctx context.Context, o O) error
	// Removed is called once, after the record has gone. last is the view from before the teardown.
	Removed func(ctx context.Context, o O, last V)
}

// A Table holds the objects of one kind, and takes them through their lives.
type Table[R Record, V View[R], O Member[R, V]] struct {
	index[R, V, O]
	kind   Kind[R, V, O]
	names  *Names
	runner *Runner
}

// NewTable returns an empty table.
func NewTable[R Record, V View[R], O Member[R, V]](kind Kind[R, V, O], runner *Runner) *Table[R, V, O] {
	return &Table[R, V, O]{
		index: index[R, V, O]{noun: kind.Noun, byKey: map[string]O{}, byID: map[string]O{}},
		kind:  kind, names: NewNames(retryPatience), runner: runner,
	}
}

// Create returns the ID of the object with this name. Unless the request is the retry of one that is under
// way or whose answer was lost, it builds the object, waits until a caller is there, and commits it.
// build must call Begin before any side effect. It goes on if the caller leaves.
func (t *Table[R, V, O]) Create(ctx context.Context, name, digest string, build func(context.Context, *Attempt) (O, error)) (string, error) {
	return t.names.Create(ctx, name, digest, func(attempt *Attempt) (string, error) { return t.create(ctx, attempt, build) })
}

// create detaches the build and the commit one by one, so that a restart of the daemon between them fails neither.
func (t *Table[R, V, O]) create(ctx context.Context, attempt *Attempt, build func(context.Context, *Attempt) (O, error)) (string, error) {
	var built O
	err := t.runner.Detach(ctx, func(ctx context.Context) (err error) {
		built, err = build(ctx, attempt)
		return err
	})
	if err != nil {
		return "", err
	}
	attempt.Stage("being saved")
	if err := attempt.AwaitCaller(); err != nil {
		return "", err
	}
	if err := t.runner.Detach(ctx, func(ctx context.Context) error { return t.kind.Commit(ctx, built) }); err != nil {
		return "", err
	}
	return built.Base().View().Record().GetId(), nil
}

// Begin saves the first record of a hidden object. If the attempt fails from here on, the object is removed.
func (t *Table[R, V, O]) Begin(attempt *Attempt, o O) error {
	t.add(o)
	attempt.OnFailure(func(ctx context.Context) { t.abandon(ctx, o) })
	return t.kind.Records.Save(o.Base().View().Record())
}

// abandon undoes a create. What cannot be undone now is left to a later check.
func (t *Table[R, V, O]) abandon(ctx context.Context, o O) {
	o.Base().abandoned.Store(true)
	if err := t.runner.Detach(ctx, func(ctx context.Context) error { return t.Remove(ctx, o) }); err != nil {
		o.Log().WithError(err).Warnf("Will try again to undo the %s's creation", t.kind.Noun)
		t.runner.RetrySoon()
	}
}

// Used notes that a caller has the object's ID. From then on a repeat of its request is a duplicate, and no retry.
func (t *Table[R, V, O]) Used(o O) {
	view := o.Base().View()
	t.names.Used(view.Name(), view.Record().GetId())
}

// Intend saves a change, and only then shows it. It comes before the side effect or the answer that depends
// on the change, which must not follow an error.
func (t *Table[R, V, O]) Intend(o O, change func(R)) error {
	record := changed(o.Base().View().Record(), change)
	if err := t.kind.Records.Save(record); err != nil {
		return err
	}
	o.Base().unsaved.Store(false)
	t.publish(o, t.kind.ViewOf(record))
	return nil
}

// Record shows a change that holds whether or not it can be saved, so that a full disk neither hides
// the truth nor blocks the removal that would free it. A later check saves it.
func (t *Table[R, V, O]) Record(o O, change func(R)) {
	record := changed(o.Base().View().Record(), change)
	t.saveOrKeep(o, record)
	t.publish(o, t.kind.ViewOf(record))
}

// Amend changes a hidden object's record in memory alone. It is for what the undo does not need, and the commit saves it.
func (t *Table[R, V, O]) Amend(o O, change func(R)) {
	t.publish(o, t.kind.ViewOf(changed(o.Base().View().Record(), change)))
}

func changed[R Record](record R, change func(R)) R {
	record = proto.CloneOf(record)
	change(record)
	return record
}

func (t *Table[R, V, O]) saveOrKeep(o O, record R) {
	err := t.kind.Records.Save(record)
	if !o.Base().unsaved.Swap(err != nil) && err != nil {
		o.Log().WithError(err).Errorf("Keeping the %s's record in memory until it can be saved", t.kind.Noun)
	}
}

// Restore takes up an object from an earlier run. A hidden one is a create that was cut short, which the
// first check undoes. One that was never used may be handed to a retry, since that run may have died before its reply.
func (t *Table[R, V, O]) Restore(o O, used bool) {
	view := o.Base().View()
	o.Base().abandoned.Store(!view.Visible())
	if view.Visible() && !view.BeingRemoved() {
		t.names.Restore(view.Name(), view.Record().GetId(), view.Record().GetRequestDigest(), used)
	}
	t.add(o)
}

// Adopt is Restore for an object whose record was lost, and has been rebuilt.
func (t *Table[R, V, O]) Adopt(o O) {
	t.saveOrKeep(o, o.Base().View().Record())
	t.Restore(o, true)
}

// Remove locks the object and removes it. After an error the record stays, so that the removal can be finished.
func (t *Table[R, V, O]) Remove(ctx context.Context, o O) error {
	unlock, err := o.Base().Exclusive(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	return t.remove(ctx, o)
}

func (t *Table[R, V, O]) remove(ctx context.Context, o O) error {
	if o.Base().Gone() {
		return nil
	}
	last := o.Base().View()
	if err := t.kind.Teardown(ctx, o); err != nil {
		return err
	}
	if err := t.kind.Records.Delete(o.Base().Key()); err != nil {
		return err
	}
	t.drop(o)
	t.names.Release(last.Name(), last.Record().GetId())
	t.kind.Removed(ctx, o, last)
	return nil
}

// Settle is the work of a check, for a caller that holds the object's lock. Because the daemon is asked
// under that lock, an old answer never overwrites a newer state.
func (t *Table[R, V, O]) Settle(ctx context.Context, o O) error {
	object := o.Base()
	view, abandoned := object.View(), object.abandoned.Load()
	if object.Gone() || !view.Visible() && !abandoned {
		return nil // It is removed, or its create is under way.
	}
	if object.Unsaved() {
		t.saveOrKeep(o, view.Record())
	}
	if abandoned || view.BeingRemoved() {
		return t.remove(ctx, o)
	}
	return t.kind.Settle(ctx, o)
}

// Check locks and settles the object. If another check is already waiting for the lock, it returns at once,
// since that one will ask the daemon later than now.
func (t *Table[R, V, O]) Check(o O) {
	if o.Base().queued.CompareAndSwap(false, true) {
		t.runQueued(o)
	}
}

// CheckSoon is Check on another goroutine.
func (t *Table[R, V, O]) CheckSoon(o O) {
	if o.Base().queued.CompareAndSwap(false, true) {
		go t.runQueued(o)
	}
}

func (t *Table[R, V, O]) runQueued(o O) {
	dequeue := sync.OnceFunc(func() { o.Base().queued.Store(false) })
	defer dequeue()
	t.runner.Background(func(ctx context.Context) {
		unlock, err := o.Base().Exclusive(ctx)
		if err != nil {
			return
		}
		defer unlock()
		dequeue() // What changes from here on needs a check of its own.
		if err := t.Settle(ctx, o); err != nil && ctx.Err() == nil && !errors.Is(err, errclass.Unavailable) {
			o.Log().WithError(err).Warnf("Will check the %s again", t.kind.Noun)
		}
	})
}
