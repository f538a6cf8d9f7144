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
	// saveDelay is for how long the cursor may lag. It costs a restart only a longer look at the log.
	saveDelay  = 5 * time.Second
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

	// io is held for one batch at a time.
	io         sync.Mutex
	transcoder transcoder
	saveTimer  *time.Timer
	closed     bool

	mu sync.Mutex
	// running is set while a goroutine drains or waits to retry; again asks it for another pass.
	running, again bool
	// ending is set once the container has ended.
	ending bool
	// hurry cuts short the wait before a retry.
	hurry chan struct{}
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
	case <-time.After(retryDelay):
	case <-f.hurry:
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

// saveLater also goes on looking at a log whose reopen may be undone. If the container is quiet,
// nothing else would notice, and its last lines would stay in a file that has no name.
func (f *Follower) saveLater() {
	if (f.transcoder.unsaved == 0 && !f.transcoder.mayBeUndone()) || f.saveTimer != nil {
		return
	}
	f.saveTimer = time.AfterFunc(saveDelay, func() {
		f.io.Lock()
		defer f.io.Unlock()
		if !f.closed {
			f.saveTimer = nil
			if f.transcoder.unsaved > 0 {
				f.transcoder.save()
			}
			f.saveLater()
			f.wake()
		}
	})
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
	signal(f.hurry)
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

// suspend stops in a way that a later run takes up at no cost.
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
