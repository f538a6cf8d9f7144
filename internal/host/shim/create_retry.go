package shim

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/criserver/criserver/internal/host/poll"
)

var retryPace = poll.Pace{First: 10 * time.Millisecond, Longest: time.Second}

// A CreateRetry repeats the create of one container's task. Its zero value is ready for use.
type CreateRetry struct {
	stop atomic.Pointer[context.CancelFunc]
}

// Until calls try until that is done, ctx ends or Stop is called. try gets a context for its own waits. A
// request must not use that one, because the daemon would clean up while the OCI runtime is still at work.
func (r *CreateRetry) Until(ctx context.Context, try func(waiting context.Context) (done bool)) {
	waiting, stop := context.WithCancel(ctx)
	defer stop()
	r.stop.Store(&stop)
	defer r.stop.CompareAndSwap(&stop, nil)
	_ = retryPace.Until(waiting, func() bool { return try(waiting) })
}

// Stop ends the waits of the latest Until, if that is under way.
func (r *CreateRetry) Stop() {
	if stop := r.stop.Load(); stop != nil {
		(*stop)()
	}
}
