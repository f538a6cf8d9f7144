package containerd

import (
	"encoding/binary"
	"fmt"
	"os"
	"path"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/host/cgroup"
)

// killedStatus is the exit status of a process that got SIGKILL.
const killedStatus = 128 + uint32(unix.SIGKILL)

// An oomWatch finds out whether the kernel killed a container for memory. It is stored state.
//
// The shim's event can come after the exit, or never, so we read the cgroup's own counter. That
// works while the cgroup exists, but systemd removes a scope as soon as it is empty. Under cgroup
// v2 its kills live on in the parent's counter. Under v1 they do not, so an alarm is set.
type oomWatch struct {
	Cgroup string `json:"cgroup"`
	// Scope is set for a systemd scope under cgroup v2.
	Scope bool `json:"scope,omitempty"`
	// Orphans is the parent's count, at the start, of kills in children that were gone.
	Orphans uint64 `json:"orphans,omitempty"`
}

// claimedKills is an attribute of a parent cgroup: how many of its orphaned kills are explained.
// There it outlives our process, and goes with the pod.
const claimedKills = "trusted.criserver.oom_kills"

var claimingKills sync.Mutex

// cgroupPath turns the cgroupsPath of an OCI spec into a path in the hierarchy.
func cgroupPath(cgroupsPath string) (resolved string, scope bool) {
	parts := strings.Split(cgroupsPath, ":")
	if strings.HasPrefix(cgroupsPath, "/") || len(parts) != 3 {
		return cgroupsPath, false
	}
	slice, err := cgroup.ExpandSlice(parts[0])
	if err != nil {
		return "", false
	}
	return path.Join(slice, parts[1]+"-"+parts[2]+".scope"), true
}

func watchOOM(cgroupsPath string) (oomWatch, *oomAlarm) {
	resolved, scope := cgroupPath(cgroupsPath)
	watch := oomWatch{Cgroup: resolved, Scope: scope && cgroup.Unified()}
	switch {
	case watch.Scope:
		watch.Orphans = orphanedKills(cgroup.At(path.Dir(resolved)).Dir("memory"))
	case scope:
		return watch, setOOMAlarm(cgroup.At(resolved).Dir("memory"))
	}
	return watch, nil
}

// settle reports whether there was an OOM kill in an ended container. Indirect evidence counts only
// for one that died of a SIGKILL that was not ours.
func (w oomWatch) settle(unexplainedKill bool, alarm *oomAlarm) bool {
	if w.Cgroup == "" {
		return false
	}
	kills, err := cgroup.At(w.Cgroup).OOMKills()
	parent := cgroup.At(path.Dir(w.Cgroup)).Dir("memory")
	switch {
	case err == nil:
		if w.Scope && kills > 0 {
			claimKills(parent, w.Orphans, kills)
		}
		return kills > 0
	case w.Scope:
		return claimOrphanedKills(parent, w.Orphans, unexplainedKill)
	default:
		return unexplainedKill && alarm.rang()
	}
}

// orphanedKills counts the OOM kills below a cgroup v2 directory that no present child accounts for.
func orphanedKills(parent string) uint64 {
	total := eventCount(parent)
	entries, _ := os.ReadDir(parent)
	for _, entry := range entries {
		if total > 0 && entry.IsDir() {
			total -= min(total, eventCount(path.Join(parent, entry.Name())))
		}
	}
	return total
}

func eventCount(dir string) uint64 {
	events, _ := os.ReadFile(path.Join(dir, "memory.events"))
	for line := range strings.Lines(string(events)) {
		if value, found := strings.CutPrefix(line, "oom_kill "); found {
			count, _ := strconv.ParseUint(strings.TrimSpace(value), 10, 64)
			return count
		}
	}
	return 0
}

// claimKills marks kills in a scope that is about to be removed as explained.
func claimKills(parent string, atStart, kills uint64) {
	claimingKills.Lock()
	defer claimingKills.Unlock()
	setClaimed(parent, max(claimed(parent), atStart)+kills)
}

// claimOrphanedKills takes the unexplained kills for a scope that has just been removed.
func claimOrphanedKills(parent string, atStart uint64, unexplainedKill bool) bool {
	claimingKills.Lock()
	defer claimingKills.Unlock()
	orphans := orphanedKills(parent)
	if orphans <= max(claimed(parent), atStart) {
		return false
	}
	setClaimed(parent, orphans)
	return unexplainedKill
}

func claimed(parent string) uint64 {
	var value [8]byte
	_, _ = unix.Getxattr(parent, claimedKills, value[:])
	return binary.BigEndian.Uint64(value[:])
}

func setClaimed(parent string, kills uint64) {
	_ = unix.Setxattr(parent, claimedKills, binary.BigEndian.AppendUint64(nil, kills), 0)
}

// An oomAlarm is an eventfd that cgroup v1 signals at each OOM, and once more when the cgroup is removed.
type oomAlarm struct{ events *os.File }

// setOOMAlarm returns nil where it cannot be set.
func setOOMAlarm(dir string) *oomAlarm {
	control, err := os.Open(path.Join(dir, "memory.oom_control"))
	if err != nil {
		return nil
	}
	defer control.Close()
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil
	}
	alarm := &oomAlarm{os.NewFile(uintptr(fd), "oom")}
	if os.WriteFile(path.Join(dir, "cgroup.event_control"), fmt.Appendf(nil, "%d %d", fd, control.Fd()), 0) != nil {
		alarm.close()
		return nil
	}
	return alarm
}

// rang reports whether a cgroup that has been removed had an OOM. The signal for the removal may lag.
func (a *oomAlarm) rang() bool {
	if a == nil || a.events.SetReadDeadline(time.Now().Add(250*time.Millisecond)) != nil {
		return false
	}
	var count [8]byte
	for signals := uint64(0); signals < 2; signals += binary.NativeEndian.Uint64(count[:]) {
		if _, err := a.events.Read(count[:]); err != nil {
			return false
		}
	}
	return true
}

func (a *oomAlarm) close() {
	if a != nil {
		_ = a.events.Close()
	}
}
