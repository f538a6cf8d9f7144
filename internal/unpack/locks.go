package unpack

import (
	"context"
	"sync"
)

// Locks has a mutex for each key, and a wait for one ends with its context. containerd's unpacker takes one of these,
// but keeps its own internal. The zero value is ready.
type Locks struct {
	mu sync.Mutex
	// held has a channel that is closed at the unlock.
	held map[string]chan struct{}
}

// Lock waits for a key.
func (l *Locks) Lock(ctx context.Context, key string) error {
	for {
		unlocked := l.take(key)
		if unlocked == nil {
			return nil
		}
		select {
		case <-unlocked:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (l *Locks) tryLock(key string) bool { return l.take(key) == nil }

// take returns nil if it took the key.
func (l *Locks) take(key string) (unlocked <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if unlocked, held := l.held[key]; held {
		return unlocked
	}
	if l.held == nil {
		l.held = map[string]chan struct{}{}
	}
	l.held[key] = make(chan struct{})
	return nil
}

// Unlock frees a key that is held.
func (l *Locks) Unlock(key string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	close(l.held[key])
	delete(l.held, key)
}
