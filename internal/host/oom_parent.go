package host

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/host/cgroup"
)

// On cgroup v2 a parent still counts the OOM kills of a child that is gone. What it counts beyond its
// present children belongs to the container that has just exited, unless an earlier exit has claimed it.
// To claim a kill is to mark it as explained, so that no other container is blamed for it.

// claimedKills is an attribute of a parent cgroup: how many kills in its removed children are
// explained. There it outlives our process, and goes with the pod. It is stored state.
const claimedKills = "trusted.criserver.oom_kills"

// claims holds those attributes. Only root may set them, so tests keep them elsewhere.
var claims = struct {
	sync.Mutex
	get func(dir, name string, value []byte) (int, error)
	set func(dir, name string, value []byte, flags int) error
}{get: unix.Getxattr, set: unix.Setxattr}

// killsInRemovedChildren reads the parent first, so that a kill between the reads is not taken for a removed child's.
func killsInRemovedChildren(parent string) uint64 {
	kills, _ := cgroup.OOMKillsIn(parent, true)
	if kills == 0 {
		return 0
	}
	children, _ := os.ReadDir(parent)
	for _, child := range children {
		if child.IsDir() {
			present, _ := cgroup.OOMKillsIn(filepath.Join(parent, child.Name()), true)
			kills -= min(kills, present)
		}
	}
	return kills
}

// claimKillsOfPresent marks as explained the kills in a cgroup that is about to be removed.
func claimKillsOfPresent(parent string, before, kills uint64) {
	claims.Lock()
	defer claims.Unlock()
	setClaimed(parent, max(claimed(parent), before)+kills)
}

// claimKillsOfRemoved takes the unexplained kills for a cgroup that has just been removed, and reports whether there were any.
func claimKillsOfRemoved(parent string, before uint64) bool {
	claims.Lock()
	defer claims.Unlock()
	removed := killsInRemovedChildren(parent)
	if removed <= max(claimed(parent), before) {
		return false
	}
	setClaimed(parent, removed)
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
