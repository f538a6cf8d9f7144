package stats

import (
	"os"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// descriptorRest is how many times its own cost a count is reused for. A proxy may hold a million
// sockets, and each takes a system call to recognise.
const descriptorRest = 200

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
		d.validUntil = time.Now().Add(cost * descriptorRest)
	}
	return d.files, d.sockets
}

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
