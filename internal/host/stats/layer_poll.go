package stats

import (
	"time"

	"github.com/criserver/criserver/internal/host/cgroup"
)

// busyBytes is the change in a container's file pages or disk writes that counts as heavy writing.
const busyBytes = 4 << 20

// activity is what a container's cgroup showed at the last poll.
type activity struct{ cpu, cache, written uint64 }

// poll marks the layer as changed if its container has run since the last poll. No process can
// write, truncate or delete a file without using CPU, and the counter is read before the walk begins, so
// no change of the container's own making is missed.
func (t tracked) poll() {
	if t.process == nil {
		// A sandboxed runtime shows no cgroup, so there is no telling that the container was idle.
		if t.pid > 0 && t.layer != nil {
			t.layer.markChanged(false)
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
	t.layer.markChanged(t.layer.seen.wroteHeavily(t.process.group))
}

// wroteHeavily guesses whether a container has written or deleted megabytes since it was last asked.
// On a real node nearly every container uses some CPU, and this puts the likely ones first.
func (a *activity) wroteHeavily(group cgroup.Group) bool {
	before := *a
	memory, _ := group.Memory()
	a.cache, a.written = memory.Cache, 0
	for _, traffic := range group.IO() {
		a.written += traffic.WriteBytes
	}
	return memory.Dirty >= busyBytes || a.written >= before.written+busyBytes ||
		max(a.cache, before.cache)-min(a.cache, before.cache) >= busyBytes
}
