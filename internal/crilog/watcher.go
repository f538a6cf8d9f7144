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
	// batchPause is the pause after each round of events, so that a busy container's lines are copied in batches.
	// A line after a quiet spell is not delayed.
	batchPause = 20 * time.Millisecond
	// interactiveBatchPause replaces it while someone is attached, and may be typing.
	interactiveBatchPause = 2 * time.Millisecond
	// pollTime is for files that cannot be watched: their directory is missing, or watches ran out.
	pollTime = 250 * time.Millisecond
)

// watcher wakes followers, all through one inotify queue. It watches directories, because spool
// files appear late and are rotated. It blocks a thread of its own. Go's poller
// would wake up for each write by a container, even during the pause between batches.
type watcher struct {
	inotify int
	// switchInotify is a second inotify instance. It reports only a container's switch from one stream to
	// the other, which must be seen at once, even during a pause.
	switchInotify int
	// interruptFD is an eventfd that interrupts the wait for events.
	interruptFD int
	attached    atomic.Int32
	done        chan struct{}

	mu        sync.Mutex
	watched   map[int32][]*subscription
	unwatched map[*subscription]struct{}
	// due are the subscriptions to wake when the pause ends.
	due map[*subscription]struct{}
	// interrupted is set once interruptFD has been written for them.
	interrupted bool
	// reported are the plain spools with writes that are in no segment yet.
	reported map[*orderWatch]struct{}
	events   []byte
	closed   bool
}

// subscription is one follower's interest in one file.
type subscription struct {
	dir, name string
	wake      func()
	watch     int32
	// order is told of the writes to a plain spool's file, which holds that stream.
	order  *orderWatch
	stream int
}

func newWatcher() (*watcher, error) {
	inotify, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("start inotify (is fs.inotify.max_user_instances reached?): %w", err)
	}
	interruptFD, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("create an eventfd: %w", err), unix.Close(inotify))
	}
	switchInotify, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		switchInotify = -1 // poll(2) ignores a negative descriptor.
		logrus.WithError(err).Warn("The order between stdout and stderr will be less exact (is fs.inotify.max_user_instances reached?)")
	}
	w := &watcher{
		inotify: inotify, switchInotify: switchInotify, interruptFD: interruptFD, done: make(chan struct{}), events: make([]byte, 64<<10),
		watched: map[int32][]*subscription{}, unwatched: map[*subscription]struct{}{},
		due: map[*subscription]struct{}{}, reported: map[*orderWatch]struct{}{},
	}
	go w.run()
	return w, nil
}

func (w *watcher) interactive(change int32) { w.attached.Add(change) }

// subscribe calls wake when a source's files change. It keeps order, if that is not nil, up to date.
func (w *watcher) subscribe(source Source, order *order, wake func()) []*subscription {
	w.mu.Lock()
	defer w.mu.Unlock()
	var subscriptions []*subscription
	for _, path := range source.paths() {
		s := &subscription{dir: filepath.Dir(path), name: filepath.Base(path), wake: wake}
		if path == filepath.Clean(source.Stderr) {
			s.stream = stderr
		}
		if err := w.watch(s); err != nil {
			if !errors.Is(err, unix.ENOENT) {
				logrus.WithError(err).Warnf("%s cannot be watched and will be polled (is fs.inotify.max_user_watches reached?)", s.dir)
			}
			w.unwatched[s] = struct{}{}
			w.interrupt()
		}
		subscriptions = append(subscriptions, s)
	}
	if order != nil {
		o := w.watchOrder(order, [2]string{source.Stdout, source.Stderr})
		for _, s := range subscriptions {
			s.order = o
		}
	}
	return subscriptions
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
	delete(w.due, s)
	if s.order != nil && !w.closed {
		delete(w.reported, s.order)
		s.order.switchWatches[s.stream].remove()
		s.order.countWatches[s.stream].remove()
	}
	subscriptions, watched := w.watched[s.watch]
	if !watched || w.closed {
		return
	}
	if w.watched[s.watch] = slices.DeleteFunc(subscriptions, func(other *subscription) bool { return other == s }); len(w.watched[s.watch]) == 0 {
		delete(w.watched, s.watch)
		_, _ = unix.InotifyRmWatch(w.inotify, uint32(s.watch))
	}
}

func (w *watcher) interrupt() {
	_, _ = unix.Write(w.interruptFD, binary.NativeEndian.AppendUint64(nil, 1))
}

func (w *watcher) run() {
	defer close(w.done)
	var counter [8]byte
	waits := []unix.PollFd{{Fd: int32(w.interruptFD), Events: unix.POLLIN}, {Fd: int32(w.inotify), Events: unix.POLLIN}}
	var polled time.Time
	for timeout := -1; ; {
		_, _ = unix.Poll(waits, timeout)
		if waits[0].Revents != 0 {
			_, _ = unix.Read(w.interruptFD, counter[:])
		}

		w.mu.Lock()
		w.observe()
		woke := len(w.due) > 0
		for s := range w.due {
			s.wake()
		}
		clear(w.due)
		w.interrupted = false
		if timeout = -1; len(w.unwatched) > 0 {
			timeout = int(pollTime.Milliseconds())
			if time.Since(polled) >= pollTime {
				polled = time.Now()
				w.pollUnwatched()
			}
		}
		closed := w.closed
		w.mu.Unlock()

		if closed {
			return
		}
		if woke {
			w.pause()
		}
	}
}

// pause wakes no follower for a while. It still records each switch of stream when it happens.
func (w *watcher) pause() {
	left := batchPause
	if w.attached.Load() > 0 {
		left = interactiveBatchPause
	}
	waits := []unix.PollFd{{Fd: int32(w.switchInotify), Events: unix.POLLIN}}
	var discarded [4 << 10]byte
	for end := time.Now().Add(left); left > 0; left = time.Until(end) {
		if n, _ := unix.Ppoll(waits, new(unix.NsecToTimespec(left.Nanoseconds())), nil); n > 0 {
			_, _ = unix.Read(w.switchInotify, discarded[:])
			w.catchUp()
		}
	}
}

// pollUnwatched tries again to watch each file that has no watch, and wakes its follower in case it has changed.
func (w *watcher) pollUnwatched() {
	for s := range w.unwatched {
		_ = w.watch(s)
		s.wake()
	}
}

// readEvents empties the queue. A buffer that is filled says that more events are waiting. It stops
// after twice what the queue holds by default, or containers that flood could keep the lock from all others.
func (w *watcher) readEvents() {
	const mostReads = 16
	for reads, more := 0, true; more && reads < mostReads; reads++ {
		n, _ := unix.Read(w.inotify, w.events)
		w.dispatch(w.events[:max(n, 0)])
		more = n > len(w.events)/2
	}
}

func (w *watcher) dispatch(events []byte) {
	for len(events) >= unix.SizeofInotifyEvent {
		watch, mask := int32(binary.NativeEndian.Uint32(events)), binary.NativeEndian.Uint32(events[4:])
		end := unix.SizeofInotifyEvent + int(binary.NativeEndian.Uint32(events[12:]))
		name, _, _ := bytes.Cut(events[unix.SizeofInotifyEvent:end], []byte{0})
		events = events[end:]

		if mask&unix.IN_Q_OVERFLOW != 0 {
			w.overflowed()
		}
		for _, s := range w.watched[watch] {
			if mask&unix.IN_IGNORED != 0 {
				w.unwatched[s] = struct{}{}
			} else if s.name == string(name) {
				w.due[s] = struct{}{}
				if s.order != nil && mask&unix.IN_MODIFY != 0 {
					s.order.written(s.stream)
					w.reported[s.order] = struct{}{}
				}
			}
		}
		if mask&unix.IN_IGNORED != 0 {
			delete(w.watched, watch)
		}
	}
}

// overflowed takes any file to have changed, since the kernel has dropped events.
func (w *watcher) overflowed() {
	for _, subscriptions := range w.watched {
		for _, s := range subscriptions {
			w.due[s] = struct{}{}
		}
	}
	for o := range w.reported {
		o.overflowed = true
	}
}

func (w *watcher) close() error {
	w.mu.Lock()
	w.closed = true
	w.interrupt()
	w.mu.Unlock()
	<-w.done
	if w.switchInotify >= 0 {
		_ = unix.Close(w.switchInotify)
	}
	return errors.Join(unix.Close(w.inotify), unix.Close(w.interruptFD))
}
