package crilog

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"
)

const (
	// restTime follows each round of events, so that a busy container's lines are copied in batches.
	// A line after a quiet spell is not delayed.
	restTime = 20 * time.Millisecond
	// interactiveRestTime replaces it while someone is attached, and may be typing.
	interactiveRestTime = 2 * time.Millisecond
	// pollTime is for files that cannot be watched: their directory is missing, or watches ran out.
	pollTime = 250 * time.Millisecond
)

// watcher wakes followers, all through one inotify instance. It watches directories, because spool
// files appear late and are rotated. It blocks a thread of its own: in the runtime's poller, each
// write by a container would cost a wake-up even during a rest.
type watcher struct {
	inotify int
	// bell is an eventfd that interrupts the wait for events.
	bell     int
	attached atomic.Int32
	done     chan struct{}

	mu        sync.Mutex
	watched   map[int32][]*subscription
	unwatched map[*subscription]struct{}
	closed    bool
}

// subscription is one follower's interest in one file.
type subscription struct {
	dir, name string
	wake      func()
	watch     int32
}

func newWatcher() (*watcher, error) {
	inotify, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("start inotify (is fs.inotify.max_user_instances reached?): %w", err)
	}
	bell, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("create an eventfd: %w", err), unix.Close(inotify))
	}
	w := &watcher{
		inotify: inotify, bell: bell, done: make(chan struct{}),
		watched: map[int32][]*subscription{}, unwatched: map[*subscription]struct{}{},
	}
	go w.run()
	return w, nil
}

func (w *watcher) interactive(change int32) { w.attached.Add(change) }

func (w *watcher) subscribe(path string, wake func()) *subscription {
	s := &subscription{dir: filepath.Dir(path), name: filepath.Base(path), wake: wake}
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := w.watch(s); err != nil {
		if !errors.Is(err, unix.ENOENT) {
			logrus.WithError(err).Warnf("%s cannot be watched and will be polled (is fs.inotify.max_user_watches reached?)", s.dir)
		}
		w.unwatched[s] = struct{}{}
		w.ring()
	}
	return s
}

func (w *watcher) watch(s *subscription) error {
	watch, err := unix.InotifyAddWatch(w.inotify, s.dir, unix.IN_MODIFY|unix.IN_CREATE|unix.IN_MOVED_TO|unix.IN_ONLYDIR)
	if err == nil {
		s.watch = int32(watch)
		w.watched[s.watch] = append(w.watched[s.watch], s)
		delete(w.unwatched, s)
	}
	return err
}

func (w *watcher) unsubscribe(s *subscription) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.unwatched, s)
	sharers, watched := w.watched[s.watch]
	if !watched || w.closed {
		return
	}
	if w.watched[s.watch] = slices.DeleteFunc(sharers, func(other *subscription) bool { return other == s }); len(w.watched[s.watch]) == 0 {
		delete(w.watched, s.watch)
		_, _ = unix.InotifyRmWatch(w.inotify, uint32(s.watch))
	}
}

func (w *watcher) ring() { _, _ = unix.Write(w.bell, binary.NativeEndian.AppendUint64(nil, 1)) }

func (w *watcher) run() {
	defer close(w.done)
	buffer := make([]byte, 64<<10)
	waits := []unix.PollFd{{Fd: int32(w.bell), Events: unix.POLLIN}, {Fd: int32(w.inotify), Events: unix.POLLIN}}
	var polled time.Time
	for timeout := -1; ; {
		_, _ = unix.Poll(waits, timeout)
		if waits[0].Revents != 0 {
			_, _ = unix.Read(w.bell, buffer[:8])
		}
		n, _ := unix.Read(w.inotify, buffer)

		w.mu.Lock()
		w.dispatch(buffer[:max(n, 0)])
		if timeout = -1; len(w.unwatched) > 0 {
			timeout = int(pollTime.Milliseconds())
			if time.Since(polled) >= pollTime {
				polled = time.Now()
				w.poll()
			}
		}
		closed := w.closed
		w.mu.Unlock()

		if closed {
			return
		}
		// A buffer that is filled says that more events are waiting.
		if n > 0 && n < len(buffer)/2 {
			w.rest()
		}
	}
}

func (w *watcher) rest() {
	if w.attached.Load() > 0 {
		time.Sleep(interactiveRestTime)
	} else {
		time.Sleep(restTime)
	}
}

func (w *watcher) poll() {
	for s := range w.unwatched {
		_ = w.watch(s)
		s.wake()
	}
}

func (w *watcher) dispatch(events []byte) {
	for len(events) >= unix.SizeofInotifyEvent {
		watch, mask := int32(binary.NativeEndian.Uint32(events)), binary.NativeEndian.Uint32(events[4:])
		end := unix.SizeofInotifyEvent + int(binary.NativeEndian.Uint32(events[12:]))
		name, _, _ := bytes.Cut(events[unix.SizeofInotifyEvent:end], []byte{0})
		events = events[end:]

		if mask&unix.IN_Q_OVERFLOW != 0 {
			w.wakeAll()
		}
		for _, s := range w.watched[watch] {
			if mask&unix.IN_IGNORED != 0 {
				w.unwatched[s] = struct{}{}
			} else if s.name == string(name) {
				s.wake()
			}
		}
		if mask&unix.IN_IGNORED != 0 {
			delete(w.watched, watch)
		}
	}
}

func (w *watcher) wakeAll() {
	for _, sharers := range w.watched {
		for _, s := range sharers {
			s.wake()
		}
	}
}

func (w *watcher) close() error {
	w.mu.Lock()
	w.closed = true
	w.ring()
	w.mu.Unlock()
	<-w.done
	return errors.Join(unix.Close(w.inotify), unix.Close(w.bell))
}
