package host

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/cgroup"
)

// An OOMWatch finds out from the kernel whether a container had an OOM kill.
//
// A daemon's word is not enough: the shim starts to watch after the process has started, and its event
// can come after the exit, or never. The cgroup's own counter is sure, but Docker removes the cgroup
// before it reports the exit, and systemd removes a scope as soon as it is empty. On cgroup v2 the kills
// then live on in the parent's counter. On v1 they do not, so an alarm is set.
type OOMWatch struct {
	// dir is the container's memory cgroup, or empty if there is none to watch.
	dir     string
	unified bool
	// killsBefore is how many kills in removed children the parent counted when the container started.
	killsBefore uint64

	mu      sync.Mutex
	alarm   *oomAlarm
	counted uint64
	closed  bool
}

func memoryDir(group backend.Cgroup) string {
	if group.Path == "" {
		return ""
	}
	return cgroup.At(group.Path).Dir("memory")
}

// PrepareOOMWatch comes before a container's start, and returns the count that WatchOOM takes.
//
// On cgroup v1 it makes the memory cgroup, so that the alarm is set before any process can be killed.
// The OCI runtime accepts a cgroup that exists; systemd makes its own.
func PrepareOOMWatch(group backend.Cgroup) (killsBefore uint64) {
	switch dir := memoryDir(group); {
	case dir == "":
	case cgroup.Unified():
		return killsInRemovedChildren(filepath.Dir(dir))
	case !group.Scope:
		_ = os.MkdirAll(dir, 0o755) // Otherwise Refresh sets the alarm once the process exists.
	}
	return 0
}

// WatchOOM begins a watch, before the container's start or after our restart. It must be ended with End or
// Close. If killsBefore is nil, no kill that the parent has counted so far is put down to this container.
func WatchOOM(group backend.Cgroup, killsBefore *uint64) *OOMWatch {
	return watchOOM(memoryDir(group), cgroup.Unified(), killsBefore)
}

func watchOOM(dir string, unified bool, killsBefore *uint64) *OOMWatch {
	w := &OOMWatch{dir: dir, unified: unified, closed: dir == ""}
	if killsBefore != nil {
		w.killsBefore = *killsBefore
	} else if unified && dir != "" {
		w.killsBefore = killsInRemovedChildren(filepath.Dir(dir))
	}
	w.Refresh()
	return w
}

// Refresh reads the cgroup's counter while it still can, and sets the alarm if the cgroup has come to exist.
func (w *OOMWatch) Refresh() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return
	}
	if !w.unified && w.alarm == nil {
		var err error
		if w.alarm, err = newOOMAlarm(w.dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
			logrus.WithError(err).Debug("Only the daemon will watch this container for OOM kills")
		}
	}
	kills, _ := cgroup.OOMKillsIn(w.dir, w.unified)
	w.counted = max(w.counted, kills)
}

// End ends the watch of a container that has exited, and reports whether it had an OOM kill. The alarm
// also rings for a parent's OOM, and the parent's counter has the kills of siblings too. So those two count
// only for a container that died of a SIGKILL that was not ours.
func (w *OOMWatch) End(unexplainedKill bool) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return false
	}
	w.closed = true
	kills, err := cgroup.OOMKillsIn(w.dir, w.unified)
	exists, killed := err == nil, max(kills, w.counted) > 0
	var suspected bool
	switch parent := filepath.Dir(w.dir); {
	case !w.unified:
		suspected = w.alarm.close(!exists && unexplainedKill && !killed) && !exists
	case !exists:
		suspected = claimKillsOfRemoved(parent, w.killsBefore)
	case kills > 0:
		claimKillsOfPresent(parent, w.killsBefore, kills)
	}
	return killed || suspected && unexplainedKill
}

// Close ends the watch of a container that never ran, or whose exit no one saw. Unlike End, it leaves the
// parent's unexplained kills to the siblings.
func (w *OOMWatch) Close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.closed {
		w.closed = true
		w.alarm.close(false)
	}
}
