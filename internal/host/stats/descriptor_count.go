package stats

import (
	"os"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// descriptorReuse keeps counting to 0.5% of a core: a count is reused for this many times the CPU that it took.
// A proxy may hold a million sockets, and each takes a system call to recognise.
const descriptorReuse = 200

// descriptorCount is a container's open files and sockets.
type descriptorCount struct {
	mu             sync.Mutex
	files, sockets uint64
	validUntil     time.Time
}

func (d *descriptorCount) get(pids []int) (files, sockets uint64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if time.Now().After(d.validUntil) {
		d.files, d.sockets = 0, 0
		cost := cpuTime(func() {
			for _, pid := range pids {
				d.add(pid)
			}
		})
		d.validUntil = time.Now().Add(cost * descriptorReuse)
	}
	return d.files, d.sockets
}

// add reads the directory in parts, and only the start of each link. procfs' FileDescriptorTargets takes a
// quarter longer and allocates six times as much, and it holds the target of every descriptor at once.
func (d *descriptorCount) add(pid int) {
	dir, err := os.Open("/proc/" + strconv.Itoa(pid) + "/fd")
	if err != nil {
		return
	}
	defer func() { _ = dir.Close() }()
	const socket = "socket:"
	target := make([]byte, len(socket))
	for err == nil {
		var names []string
		names, err = dir.Readdirnames(1024)
		d.files += uint64(len(names))
		for _, name := range names {
			if n, err := unix.Readlinkat(int(dir.Fd()), name, target); err == nil && string(target[:n]) == socket {
				d.sockets++
			}
		}
	}
}
