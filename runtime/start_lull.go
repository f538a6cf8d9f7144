package runtime

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/criserver/criserver/internal/lifecycle"
)

const (
	// lullAfter is longer than the gaps between kubelet's calls for one pod.
	lullAfter = time.Second
	// lullPatience ends the wait on a node where something is always starting.
	lullPatience = time.Minute
	// turnLimit lets the next job go ahead beside one that is stuck.
	turnLimit = 5 * time.Second
)

// startTraffic follows the node's starts of pods and containers, so that work which can wait takes no CPU from them.
type startTraffic struct {
	underWay atomic.Int64
	ended    atomic.Pointer[time.Time]
	turn     lifecycle.Lock
	patience time.Duration
}

func newStartTraffic() *startTraffic {
	t := &startTraffic{turn: lifecycle.NewLock(), patience: lullPatience}
	t.begin()() // A server that has just started has its first reconcile to do.
	return t
}

func (t *startTraffic) begin() (end func()) {
	t.underWay.Add(1)
	return func() {
		t.ended.Store(new(time.Now()))
		t.underWay.Add(-1)
	}
}

func (t *startTraffic) quiet() bool {
	return t.underWay.Load() == 0 && time.Since(*t.ended.Load()) >= lullAfter
}

// inLull runs jobs one at a time, each once nothing is starting. It drops a job that is no longer wanted.
func (t *startTraffic) inLull(ctx context.Context, wanted func() bool, job func()) {
	overdue := time.Now().Add(t.patience)
	unlock, err := t.turn.Exclusive(ctx)
	if err != nil {
		return
	}
	unlock = sync.OnceFunc(unlock)
	defer unlock()
	for ; ctx.Err() == nil && wanted(); time.Sleep(lullAfter / 10) {
		if t.quiet() || time.Now().After(overdue) {
			defer time.AfterFunc(turnLimit, unlock).Stop()
			job()
			return
		}
	}
}
