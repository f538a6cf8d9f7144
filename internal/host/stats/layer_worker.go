package stats

import (
	"context"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// pollEvery is how often containers are checked for signs of change.
	pollEvery = 4 * time.Second
	// timeSlice is for how long one layer is walked before the worker moves on to the next.
	timeSlice = 2 * time.Millisecond
)

// The worker's queues take turns, so neither can starve the other.
const (
	busyQueue = iota
	quietQueue
)

// worker counts layers round-robin, so that a huge one delays a small one by only one time slice.
type worker struct {
	queues [2][]*layer
	last   int
	// credit is the CPU time that may be spent before the next poll. A debt is carried over.
	credit time.Duration
}

// Run measures the writable layers that may have changed, within the budget, until ctx ends.
func (c *Collector) Run(ctx context.Context) {
	ticker := time.NewTicker(c.pollEvery)
	defer ticker.Stop()
	allowance := time.Duration(c.diskBudget * float64(c.pollEvery))
	var w worker
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		w.credit = min(w.credit, 0) + allowance
		for _, t := range c.all() {
			t.poll()
			if t.layer != nil {
				w.enqueue(t.layer)
			}
		}
		// A cold disk takes time but little CPU, so the credit may outlast the interval. The interval
		// starts after the polls and holds at least one slice, or a slow node would never count a layer.
		nextPoll := time.Now().Add(c.pollEvery)
		for w.credit > 0 && ctx.Err() == nil {
			if !w.runSlice() || time.Now().After(nextPoll) {
				break
			}
		}
	}
}

func (w *worker) enqueue(l *layer) {
	changed, busy := l.due()
	switch {
	case !changed:
	case !l.queued && busy:
		w.queues[busyQueue] = append(w.queues[busyQueue], l)
	case !l.queued:
		w.queues[quietQueue] = append(w.queues[quietQueue], l)
	case busy:
		if i := slices.Index(w.queues[quietQueue], l); i >= 0 {
			w.queues[quietQueue] = slices.Delete(w.queues[quietQueue], i, i+1)
			w.queues[busyQueue] = append(w.queues[busyQueue], l)
		}
	}
	l.queued = l.queued || changed
}

// runSlice gives the next layer one time slice, and reports whether any layer was waiting.
func (w *worker) runSlice() bool {
	if other := 1 - w.last; len(w.queues[other]) > 0 {
		w.last = other
	}
	queue := &w.queues[w.last]
	if len(*queue) == 0 {
		return false
	}
	l := (*queue)[0]
	(*queue)[0], *queue = nil, (*queue)[1:]
	w.credit -= cpuTime(func() { l.queued = l.count(time.Now().Add(timeSlice)) })
	if l.queued {
		*queue = append(*queue, l)
	}
	return true
}

// cpuTime returns the CPU that work takes, which leaves out its waits for the disk and for a core.
func cpuTime(work func()) time.Duration {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before, after unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &before)
	work()
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &after)
	return time.Duration(after.Nano() - before.Nano())
}
