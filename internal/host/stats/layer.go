package stats

import (
	"errors"
	"io/fs"
	"path/filepath"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/host/diskusage"
)

// layer is a container's writable layer and its last count.
type layer struct {
	dir        string
	filesystem diskusage.Filesystem

	// These belong to the worker.
	seen   activity
	queued bool

	// walking is held for one turn at a time. No reader of figures needs it.
	walking sync.Mutex
	walk    *diskusage.Walk
	dropped bool
	warned  bool

	mu         sync.Mutex
	usage      diskusage.Usage
	measuredAt time.Time
	// changedAt is when a change was first suspected that no walk, done or under way, is sure to see.
	changedAt time.Time
	// staleAt is changedAt as it was when the walk under way began.
	staleAt time.Time
	// busy says that the change came with signs of much writing.
	busy bool
}

func newLayer(dir string) *layer {
	now := time.Now()
	l := &layer{dir: dir, measuredAt: now, changedAt: now}
	// kubelet fails a whole stats call over a mount point that has gone, so it must outlive the layer.
	l.filesystem, _ = diskusage.FilesystemOf(filepath.Dir(dir))
	return l
}

func (l *layer) figure() (diskusage.Usage, time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.usage, l.measuredAt
}

func (l *layer) staleness() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case !l.staleAt.IsZero():
		return time.Since(l.staleAt)
	case !l.changedAt.IsZero():
		return time.Since(l.changedAt)
	}
	return 0
}

// suspect asks for a new count.
func (l *layer) suspect(busy bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.changedAt.IsZero() {
		l.changedAt = time.Now()
	}
	l.busy = l.busy || busy
}

func (l *layer) due() (changed, busy bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return !l.changedAt.IsZero(), l.busy
}

// count walks until the deadline, and reports whether the walk needs another turn.
func (l *layer) count(deadline time.Time) (more bool) {
	l.walking.Lock()
	defer l.walking.Unlock()
	if l.dropped {
		return false
	}
	var err error
	if l.walk == nil {
		l.begin()
		l.walk, err = diskusage.Start(l.dir)
	}
	for more = true; more && err == nil; {
		if more, err = l.walk.Step(); more && err == nil && time.Now().After(deadline) {
			return true
		}
	}
	l.end(err)
	return false
}

func (l *layer) begin() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.staleAt, l.changedAt, l.busy = l.changedAt, time.Time{}, false
}

func (l *layer) end(err error) {
	var usage diskusage.Usage
	if l.walk != nil {
		usage = l.walk.Usage()
		l.walk.Close()
		l.walk = nil
	}
	// A layer that was removed behind our back takes no space.
	failed := err != nil && !errors.Is(err, fs.ErrNotExist)
	if failed && !l.warned {
		logrus.WithError(err).Warnf("The writable layer %s cannot be measured", l.dir)
	}
	l.warned = failed

	l.mu.Lock()
	defer l.mu.Unlock()
	if failed {
		l.changedAt = l.staleAt
	} else {
		l.usage, l.measuredAt = usage, time.Now()
	}
	l.staleAt = time.Time{}
}

// drop ends all counting, and waits at most one turn to do so.
func (l *layer) drop() {
	l.walking.Lock()
	defer l.walking.Unlock()
	l.dropped = true
	if l.walk != nil {
		l.walk.Close()
		l.walk = nil
	}
}
