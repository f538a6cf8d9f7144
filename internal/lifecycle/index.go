package lifecycle

import (
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/criserver/criserver/internal/errclass"
)

// index holds every object by key, and the visible ones by ID. Its lock is never held across I/O.
type index[R Record, V View[R], O Member[R, V]] struct {
	noun        string
	mu          sync.RWMutex
	byKey, byID map[string]O
}

func (x *index[R, V, O]) add(o O) {
	x.mu.Lock()
	x.byKey[o.Base().key] = o
	x.mu.Unlock()
	x.publish(o, o.Base().View())
}

func (x *index[R, V, O]) publish(o O, view V) {
	x.mu.Lock()
	defer x.mu.Unlock()
	o.Base().view.Store(&view)
	if view.Visible() {
		x.byID[view.Record().GetId()] = o
	}
}

func (x *index[R, V, O]) drop(o O) {
	x.mu.Lock()
	defer x.mu.Unlock()
	o.Base().gone.Store(true)
	delete(x.byKey, o.Base().key)
	delete(x.byID, o.Base().View().Record().GetId())
}

// Find returns the visible object with this ID, or with a prefix that only it has.
func (x *index[R, V, O]) Find(id string) (found O, err error) {
	if id == "" {
		return found, errclass.Invalid.Errorf("%s_id is required", strings.ReplaceAll(x.noun, " ", "_"))
	}
	switch matches := x.WithPrefix(id); len(matches) {
	case 0:
		return found, errclass.NotFound.Errorf("%s %q not found", x.noun, id)
	case 1:
		return matches[0], nil
	default:
		return found, errclass.Invalid.Errorf("%d %s IDs begin with %q: give more digits", len(matches), x.noun, id)
	}
}

// WithPrefix returns the visible objects whose ID has this prefix.
func (x *index[R, V, O]) WithPrefix(prefix string) []O {
	x.mu.RLock()
	defer x.mu.RUnlock()
	if exact, found := x.byID[prefix]; found {
		return []O{exact}
	}
	var matches []O
	if prefix == "" {
		matches = make([]O, 0, len(x.byID))
	}
	for id, o := range x.byID {
		if strings.HasPrefix(id, prefix) {
			matches = append(matches, o)
		}
	}
	return matches
}

// ByID returns the visible object with exactly this ID, or nil.
func (x *index[R, V, O]) ByID(id string) O {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return x.byID[id]
}

// ByKey returns the object with this key, even a hidden one, or nil.
func (x *index[R, V, O]) ByKey(key string) O {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return x.byKey[key]
}

// All includes the hidden objects.
func (x *index[R, V, O]) All() []O {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return slices.Collect(maps.Values(x.byKey))
}
