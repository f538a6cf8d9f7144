package host

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// removalSignalLag is how long we wait for the signal that the kernel sends after it has removed a cgroup.
const removalSignalLag = 250 * time.Millisecond

// oomAlarm is a cgroup v1 notification. The kernel signals it for each OOM, and once more when the cgroup is removed.
type oomAlarm struct {
	events *os.File
	done   chan struct{}
	// These belong to listen until done is closed.
	signals uint64
	rang    bool
}

func newOOMAlarm(dir string) (*oomAlarm, error) {
	control, err := os.Open(filepath.Join(dir, "memory.oom_control"))
	if err != nil {
		return nil, err
	}
	defer control.Close()
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, err
	}
	alarm := &oomAlarm{events: os.NewFile(uintptr(fd), "eventfd"), done: make(chan struct{})}
	if err := os.WriteFile(filepath.Join(dir, "cgroup.event_control"), fmt.Appendf(nil, "%d %d", fd, control.Fd()), 0); err != nil {
		_ = alarm.events.Close()
		return nil, err
	}
	go alarm.listen(dir)
	return alarm, nil
}

func (a *oomAlarm) listen(dir string) {
	defer close(a.done)
	var count [8]byte
	for {
		if _, err := a.events.Read(count[:]); err != nil {
			return
		}
		a.signals += binary.NativeEndian.Uint64(count[:])
		// The kernel takes a cgroup's files away before it signals the removal.
		if _, err := os.Stat(filepath.Join(dir, "memory.oom_control")); err == nil {
			a.rang = true
		}
	}
}

// close reports whether the alarm rang for an OOM. The cgroup is gone by then, so two signals mean an OOM
// and the removal. A single one may be either, because the removal's can lag. If an OOM is suspected, close
// waits a moment to see whether a second comes.
func (a *oomAlarm) close(suspected bool) bool {
	if a == nil {
		return false
	}
	defer a.events.Close()
	_ = a.events.SetReadDeadline(time.Unix(1, 0))
	<-a.done
	var count [8]byte
	if raw, err := a.events.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if _, err := unix.Read(int(fd), count[:]); err == nil {
				a.signals += binary.NativeEndian.Uint64(count[:])
			}
		})
	}
	if suspected && !a.rang && a.signals == 1 {
		_ = a.events.SetReadDeadline(time.Now().Add(removalSignalLag))
		_, err := a.events.Read(count[:])
		return err == nil
	}
	return a.rang || a.signals > 1
}
