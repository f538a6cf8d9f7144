package crilog

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/errclass"
)

const (
	// saveDelay is for how long the saved cursor may lag. After a restart, a stale one only means more of the log to scan.
	saveDelay = 5 * time.Second
	// retryDelay is the wait after a failed pass, as on a full disk.
	retryDelay = time.Second
)

var errStopped = errors.New("the log is no longer followed")

// Follower keeps one container's log. It has a goroutine and buffers only while there is output.
type Follower struct {
	manager *Manager
	source  Source
	// order is nil for a json-file spool, which holds both streams in one file.
	order *order
	taps  tapSet

	// io guards the three fields below. It is released between batches, so that Reopen and Close wait for one at most.
	io         sync.Mutex
	transcoder transcoder
	saveTimer  *time.Timer
	closed     bool

	// mu is never held across I/O, so that wake cannot block the watcher.
	mu sync.Mutex
	// running is set while a goroutine drains or waits to retry; again asks it for another pass.
	running, again bool
	// ending is set once the container has ended.
	ending bool
	// retryNow cuts short the wait before a retry.
	retryNow chan struct{}
	// waiters are the calls of Finish that get the result of the next final pass.
	waiters []chan error

	// done is closed when the follower stops, and result then says why.
	done   chan struct{}
	result error
}

// wake says that the spool may have grown. It never blocks.
func (f *Follower) wake() {
	f.taps.wake()
	f.mu.Lock()
	defer f.mu.Unlock()
	f.again = true
	if !f.running {
		f.running = true
		go f.run()
	}
}

func (f *Follower) run() {
	failing := false
	for {
		f.mu.Lock()
		again, final, waiters := f.again, f.ending, f.waiters
		f.running, f.again, f.waiters = again, false, nil
		f.mu.Unlock()
		if !again {
			return
		}
		err := f.drain(final)
		if errors.Is(err, errStopped) {
			return
		}
		if err != nil {
			for _, waiter := range waiters {
				waiter <- err
			}
			if !failing {
				f.logger().WithError(err).Warn("Output waits in the spool until the log can be written")
			}
			f.awaitRetry()
		} else if failing {
			f.logger().Info("The log is being written again")
		}
		failing = err != nil
	}
}

func (f *Follower) logger() *logrus.Entry {
	return logrus.WithField("log", f.transcoder.name.String())
}

func (f *Follower) awaitRetry() {
	select {
	case <-time.After(f.manager.retryDelay):
	case <-f.retryNow:
	case <-f.done:
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.again = true
}

func (f *Follower) drain(final bool) error {
	for {
		if more, err := f.step(final); err != nil || !more {
			return err
		}
	}
}

func (f *Follower) step(final bool) (bool, error) {
	f.io.Lock()
	defer f.io.Unlock()
	if f.closed {
		return false, errStopped
	}
	more, err := f.transcoder.step(final)
	if final && !more && err == nil {
		f.transcoder.finish()
		f.stopLocked(nil)
		return false, errStopped
	}
	f.saveLater()
	return more, err
}

// saveLater sets the timer that saves the cursor. It keeps the timer going while kubelet may still rename the previous
// file back over the log. A quiet container causes no other pass, so its last lines would stay in the unlinked file.
func (f *Follower) saveLater() {
	if (f.transcoder.unsaved == 0 && !f.transcoder.mayBeUndone()) || f.saveTimer != nil {
		return
	}
	f.saveTimer = time.AfterFunc(f.manager.saveDelay, f.saveNow)
}

func (f *Follower) saveNow() {
	f.io.Lock()
	defer f.io.Unlock()
	if f.closed {
		return
	}
	f.saveTimer = nil
	if f.transcoder.unsaved > 0 {
		f.transcoder.save()
	}
	f.saveLater()
	f.wake()
}

// Reopen moves on to a new file at the log's path, after kubelet has renamed the old one. The new
// file exists on return, and the old one gets nothing more. After an error the old one is kept.
func (f *Follower) Reopen() error {
	f.io.Lock()
	defer f.io.Unlock()
	if f.closed {
		return errclass.WrongState.Errorf("the log cannot be reopened, because the container is not running")
	}
	defer f.saveLater()
	return f.transcoder.reopen()
}

// Finish writes the rest of an ended container's output, an unterminated last line included, and
// stops. It is idempotent. After an error, or when ctx ends, the work goes on in the background.
func (f *Follower) Finish(ctx context.Context) error {
	f.taps.end(nil)
	failed := make(chan error, 1)
	f.mu.Lock()
	f.ending, f.waiters = true, append(f.waiters, failed)
	f.mu.Unlock()
	f.wake()
	signal(f.retryNow)
	select {
	case <-f.done:
		return f.result
	case err := <-failed:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Close stops at once, for a container that is being removed. It is idempotent.
func (f *Follower) Close() {
	f.io.Lock()
	defer f.io.Unlock()
	f.stopLocked(nil)
}

// suspend saves the cursor and stops, so that the next run of the server resumes without a scan of the log.
func (f *Follower) suspend() {
	f.io.Lock()
	defer f.io.Unlock()
	if !f.closed && f.transcoder.unsaved > 0 {
		f.transcoder.save()
	}
	f.stopLocked(errclass.Unavailable.Errorf("the server is shutting down"))
}

func (f *Follower) stopLocked(result error) {
	if f.closed {
		return
	}
	f.closed, f.result = true, result
	if f.saveTimer != nil {
		f.saveTimer.Stop()
	}
	f.manager.forget(f)
	f.taps.end(result)
	f.transcoder.close()
	close(f.done)
}

// signal leaves a token in a channel of capacity one, unless one is there.
func signal(channel chan struct{}) {
	select {
	case channel <- struct{}{}:
	default:
	}
}
