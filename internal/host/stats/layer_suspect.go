package stats

import (
	"time"

	"github.com/criserver/criserver/internal/host/cgroup"
)

// busyBytes is the movement in a container's file pages that counts as much writing.
const busyBytes = 4 << 20

// activity is what a container's cgroup showed at the last poll.
type activity struct{ cpu, cache, written uint64 }

// poll suspects the layer of a container that has run since the last poll. No process can write,
// truncate or delete a file without using CPU, and the counter is read before the walk begins, so
// no change of the container's own making is missed.
func (t tracked) poll() {
	if t.process == nil {
		// A sandboxed runtime shows no cgroup, and so no sign of rest.
		if t.pid > 0 && t.layer != nil {
			t.layer.suspect(false)
		}
		return
	}
	usage, err := t.process.group.CPUUsage()
	if err == nil {
		t.process.cpu.observe(time.Now(), usage)
	}
	if t.layer == nil || (err == nil && usage == t.layer.seen.cpu) {
		return
	}
	t.layer.seen.cpu = usage
	t.layer.suspect(t.layer.seen.wroteMuch(t.process.group))
}

// wroteMuch guesses whether a container has written or deleted megabytes since it was last asked.
// On a real node nearly every container uses some CPU, and this puts the likely ones first.
func (a *activity) wroteMuch(group cgroup.Group) bool {
	before := *a
	memory, _ := group.Memory()
	a.cache, a.written = memory.Cache, 0
	for _, traffic := range group.IO() {
		a.written += traffic.WriteBytes
	}
	return memory.Dirty >= busyBytes || a.written >= before.written+busyBytes ||
		max(a.cache, before.cache)-min(a.cache, before.cache) >= busyBytes
}
