package host

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// On cgroup v2 a parent still counts the OOM kills of a child that is gone. What it counts beyond its
// present children, and no earlier exit has claimed, belongs to the container that has just exited.

// claimedKills is an attribute of a parent cgroup: how many kills in its departed children are
// explained. There it outlives our process, and goes with the pod. It is stored state.
const claimedKills = "trusted.criserver.oom_kills"

// claims holds those attributes. Only root may set them, so tests keep them elsewhere.
var claims = struct {
	sync.Mutex
	get func(dir, name string, value []byte) (int, error)
	set func(dir, name string, value []byte, flags int) error
}{get: unix.Getxattr, set: unix.Setxattr}

// departedKills reads the parent first, so that a kill between the reads is not taken for a departed child's.
func departedKills(parent string) uint64 {
	kills := killsIn(parent)
	if kills == 0 {
		return 0
	}
	children, _ := os.ReadDir(parent)
	for _, child := range children {
		if child.IsDir() {
			kills -= min(kills, killsIn(filepath.Join(parent, child.Name())))
		}
	}
	return kills
}

// killsIn returns zero for a cgroup that is gone.
func killsIn(dir string) uint64 {
	events, _ := os.ReadFile(filepath.Join(dir, "memory.events"))
	for line := range strings.Lines(string(events)) {
		if count, found := strings.CutPrefix(line, "oom_kill "); found {
			kills, _ := strconv.ParseUint(strings.TrimSpace(count), 10, 64)
			return kills
		}
	}
	return 0
}

// claimOwnKills marks as explained the kills in a cgroup that is about to be removed.
func claimOwnKills(parent string, before, kills uint64) {
	claims.Lock()
	defer claims.Unlock()
	setClaimed(parent, max(claimed(parent), before)+kills)
}

// claimDepartedKills takes the unexplained kills for a cgroup that has just been removed, and reports whether there were any.
func claimDepartedKills(parent string, before uint64) bool {
	claims.Lock()
	defer claims.Unlock()
	departed := departedKills(parent)
	if departed <= max(claimed(parent), before) {
		return false
	}
	setClaimed(parent, departed)
	return true
}

func claimed(parent string) uint64 {
	var value [8]byte
	_, _ = claims.get(parent, claimedKills, value[:]) // It is absent until the first claim.
	return binary.BigEndian.Uint64(value[:])
}

func setClaimed(parent string, kills uint64) {
	_ = claims.set(parent, claimedKills, binary.BigEndian.AppendUint64(nil, kills), 0)
}
