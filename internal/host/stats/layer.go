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

	// Only the worker's goroutine uses these two.
	seen   activity
	queued bool

	// walking guards the three fields below, and is held for one time slice. Stats calls never take it, so they wait for no disk.
	walking sync.Mutex
	walk    *diskusage.Walk
	dropped bool
	warned  bool

	mu         sync.Mutex
	usage      diskusage.Usage
	measuredAt time.Time
	// changedAt is when the layer was first marked as changed since the last walk began, or zero.
	changedAt time.Time
	// staleAt is changedAt as it was when the walk under way began.
	staleAt time.Time
	// busy says that the change came with signs of much writing.
	busy bool
}

func newLayer(dir string) *layer {
	now := time.Now()
	l := &layer{dir: dir, measuredAt: now, changedAt: now}
	// Ask about the parent, whose mount point outlives the layer. kubelet fails a whole stats call over one
	// that has gone (getFsInfo in Kubernetes' pkg/kubelet/stats/cri_stats_provider.go).
	l.filesystem, _ = diskusage.FilesystemOf(filepath.Dir(dir))
	return l
}

func (l *layer) lastCount() (diskusage.Usage, time.Time) {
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

// markChanged asks for a new count.
func (l *layer) markChanged(busy bool) {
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

// count walks until the deadline, and reports whether the walk needs more time.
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

// drop ends all counting, and waits at most one time slice to do so.
func (l *layer) drop() {
	l.walking.Lock()
	defer l.walking.Unlock()
	l.dropped = true
	if l.walk != nil {
		l.walk.Close()
		l.walk = nil
	}
}
