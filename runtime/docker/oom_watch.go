package docker

import (
	"encoding/binary"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/host/cgroup"
)

// exitKilled is the exit code after SIGKILL.
const exitKilled = 128 + 9

const removalSignalLag = 250 * time.Millisecond

// oomWatch gathers the kernel's own evidence of an OOM kill. Docker's flag is not enough: its shim
// starts watching after the process starts, its event may trail the exit, and by the time Docker
// reports the exit the cgroup is gone. All methods accept a nil watch.
type oomWatch struct {
	// On cgroup v1:
	memoryDir string
	alarm     atomic.Pointer[oomAlarm]
	// On cgroup v2:
	parent *oomAccount

	once    sync.Once
	verdict bool
}

// watch is called before the start.
func (l *oomLedger) watch(r record, id string) *oomWatch {
	group := r.cgroupPath(id)
	if group == "" || r.Pause {
		return nil
	}
	if cgroup.Unified() {
		return &oomWatch{parent: l.open(cgroup.At(path.Dir(group)).Dir("memory"))}
	}
	w := &oomWatch{memoryDir: cgroup.At(group).Dir("memory")}
	// runc accepts a cgroup that exists. systemd makes its own, which is watched from the start on.
	if w.memoryDir != "" && !r.Systemd && os.MkdirAll(w.memoryDir, 0o755) == nil {
		w.started()
	}
	return w
}

func (w *oomWatch) started() {
	if w == nil || w.memoryDir == "" || w.alarm.Load() != nil {
		return
	}
	alarm, err := newOOMAlarm(w.memoryDir)
	if err != nil {
		logrus.WithError(err).Debug("Only Docker will watch this container for OOM kills")
	}
	w.alarm.Store(alarm)
}

// settle ends the watch. It reports an OOM kill only if the container died of a SIGKILL that was
// not ours, and gives its first answer ever after.
func (w *oomWatch) settle(unexplainedKill bool) bool {
	if w == nil {
		return false
	}
	w.once.Do(func() {
		rang, counted := w.alarm.Load().close(unexplainedKill), w.parent.close()
		w.verdict = unexplainedKill && (rang || counted)
	})
	return w.verdict
}

func (w *oomWatch) stop() { w.settle(false) }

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
	alarm.rang = oomKills(control.Name()) > 0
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

// close reports whether the alarm rang for an OOM. If one is suspected, it waits a moment for the
// signal of the removal, which may lag and tells that a lone signal was not that one.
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
