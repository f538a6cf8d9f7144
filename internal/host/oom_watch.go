package host

import (
	"os"
	"path"
	"sync"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/cgroup"
)

// An OOMWatch finds out from the kernel whether a container had an OOM kill.
//
// A daemon's report is not enough: the shim starts to watch after the process has started, and its event
// can come after the exit, or never. The cgroup's own counter is sure, but Docker removes the cgroup
// before it reports the exit, and systemd removes a scope as soon as it is empty. On cgroup v2 the kills
// then live on in the parent's counter. On v1 they do not, so an alarm is set.
type OOMWatch struct {
	group backend.Cgroup
	// killsBefore is the parent's count of kills in departed children when the container started.
	killsBefore uint64

	mu      sync.Mutex
	alarm   *oomAlarm
	counted uint64
	ended   bool
}

// PrepareOOMWatch comes before a container's start, and returns the count that WatchOOM takes.
//
// On cgroup v1 it makes the memory cgroup, so that the alarm is set before any process can be killed.
// The OCI runtime accepts a cgroup that exists; systemd makes its own.
func PrepareOOMWatch(group backend.Cgroup) (killsBefore uint64) {
	switch {
	case group.Path == "":
	case cgroup.Unified():
		return departedKills(parentDir(group))
	case !group.Scope:
		_ = os.MkdirAll(cgroup.At(group.Path).Dir("memory"), 0o755) // Otherwise Arm tries again once the process exists.
	}
	return 0
}

// WatchOOM begins a watch, before the container's start or after our restart. It must be ended with End.
func WatchOOM(group backend.Cgroup, killsBefore uint64) *OOMWatch {
	w := &OOMWatch{group: group, killsBefore: max(killsBefore, group.OOMKillsBefore)}
	w.Arm()
	return w
}

// Arm reads the counter and sets the alarm, if the cgroup exists by now. It may be called again and again.
func (w *OOMWatch) Arm() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.group.Path == "" || w.ended || w.alarm != nil {
		return
	}
	group := cgroup.At(w.group.Path)
	if !cgroup.Unified() {
		var err error
		if w.alarm, err = newOOMAlarm(group.Dir("memory")); err != nil && !os.IsNotExist(err) {
			logrus.WithError(err).Debug("Only the daemon will watch this container for OOM kills")
		}
	}
	kills, _ := group.OOMKills() // The cgroup may not exist yet, or any more.
	w.counted = max(w.counted, kills)
}

// End ends the watch, and reports whether the container had an OOM kill. The alarm also rings for a
// parent's OOM, and the parent's counter has the kills of siblings too. So those two count only for a
// container that died of a SIGKILL that was not ours.
func (w *OOMWatch) End(unexplainedKill bool) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.group.Path == "" || w.ended {
		return false
	}
	w.ended = true
	kills, err := cgroup.At(w.group.Path).OOMKills()
	gone, killed := err != nil, max(kills, w.counted) > 0
	var suspected bool
	switch {
	case !cgroup.Unified():
		suspected = w.alarm.close(gone && unexplainedKill && !killed) && gone
	case gone:
		suspected = claimDepartedKills(parentDir(w.group), w.killsBefore)
	case kills > 0:
		claimOwnKills(parentDir(w.group), w.killsBefore, kills)
	}
	return killed || suspected && unexplainedKill
}

func parentDir(group backend.Cgroup) string { return cgroup.At(path.Dir(group.Path)).Dir("memory") }
