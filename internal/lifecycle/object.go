// Package lifecycle is the life that pods and containers share.
//
// An object has one record on disk, one immutable view of it in memory, and one lock for writers. Its
// [Table] takes it through these steps:
//
//	Create   reserves the name, builds the object apart from its caller, and commits it
//	Begin    saves the first record, before any side effect; from here on a failure removes the object
//	Intend   saves a change before its side effect, and only then shows it
//	Record   shows a change that has happened, even if it cannot be saved yet
//	Check    brings the object in line with the daemon, and finishes what was cut short
//	Remove   frees what the record names, and then deletes the record
//	Restore  takes up a record after a restart
//
// A create has no undo of its own. Because each side effect is in the record before it happens, Remove
// undoes any part of one, and it does so in the same way after a failure and after a crash.
package lifecycle

import (
	"sync/atomic"

	"google.golang.org/protobuf/proto"
)

// Record is what is saved of an object.
type Record interface {
	proto.Message
	// GetKey is chosen before any side effect. GetId is the CRI ID, which a daemon may choose later.
	GetKey() string
	GetId() string
	GetRequestDigest() string
}

// View is an immutable snapshot of an object, with whatever its readers need beside the record.
type View[R Record] interface {
	Record() R
	// Name is what only one object may have at a time, in words that suit an error.
	Name() string
	// Visible is false until the create has been committed. Callers cannot find a hidden object.
	Visible() bool
	// BeingRemoved reports whether a removal has begun, which recovery must finish.
	BeingRemoved() bool
}

// Object is embedded in a pod or a container.
type Object[R Record, V View[R]] struct {
	// Lock is held by whoever changes the object. A pod is locked before its containers.
	Lock
	key  string
	view atomic.Pointer[V]
	// abandoned marks a create that no call is working on any more.
	abandoned atomic.Bool
	// unsaved marks a record that is newer in memory than on disk.
	unsaved atomic.Bool
	// queued marks an object for whose lock a check is waiting.
	queued atomic.Bool
	gone   atomic.Bool
}

// NewObject returns an object that is in no table yet.
func NewObject[R Record, V View[R]](view V) *Object[R, V] {
	o := &Object[R, V]{Lock: NewLock(), key: view.Record().GetKey()}
	o.view.Store(&view)
	return o
}

// Base gives a [Table] the Object that is embedded in one of its members.
func (o *Object[R, V]) Base() *Object[R, V] { return o }

// Key returns the record's key.
func (o *Object[R, V]) Key() string { return o.key }

// View returns the latest snapshot. It needs no lock.
func (o *Object[R, V]) View() V { return *o.view.Load() }

// Gone reports whether the object has been removed.
func (o *Object[R, V]) Gone() bool { return o.gone.Load() }

// Unsaved reports whether a crash would lose the latest change.
func (o *Object[R, V]) Unsaved() bool { return o.unsaved.Load() }

// Unfinished reports whether a check has a removal to finish or a record to save.
func (o *Object[R, V]) Unfinished() bool {
	return o.abandoned.Load() || o.unsaved.Load() || o.View().BeingRemoved()
}
