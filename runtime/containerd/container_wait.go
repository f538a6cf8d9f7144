package containerd

import (
	"context"

	"google.golang.org/grpc/codes"

	"github.com/criserver/criserver/internal/host/containerdapi"
)

// An exitWait is the goroutine that waits for one task's exit.
type exitWait struct {
	cancel context.CancelFunc
	done   chan struct{}
}

// startExitWait tells the core when a running container exits. It does nothing if a wait is under way.
func (b *Backend) startExitWait(c *container) {
	ctx, cancel := context.WithCancel(b.life)
	wait := &exitWait{cancel, make(chan struct{})}
	if !c.wait.CompareAndSwap(nil, wait) {
		cancel()
		return
	}
	go func() {
		defer cancel()
		exited := b.waitForExit(ctx, c)
		c.wait.Store(nil)
		close(wait.done)
		if exited {
			b.notify(c.id)
		}
	}()
}

// stopExitWait returns once no wait can report an exit any more.
func (c *container) stopExitWait() {
	if wait := c.wait.Load(); wait != nil {
		wait.cancel()
		<-wait.done
	}
}

// waitForExit reports whether the container may have ended.
func (b *Backend) waitForExit(ctx context.Context, c *container) bool {
	for ctx.Err() == nil {
		current := b.connection.Load()
		if current != nil {
			reply, err := b.api.Wait(ctx, c.id, "")
			if err == nil {
				c.recordExit(reply.GetExitStatus(), reply.GetExitedAt())
				return true
			}
			if code := containerdapi.Code(err); code != codes.Unavailable && code != codes.Canceled {
				// The task is gone or its shim died. Inspect will tell, once the daemon has cleaned up.
				return code == codes.NotFound
			}
		}
		if b.waitAtShim(ctx, c) {
			return true
		}
		// The List that follows the next Connect starts a new wait. But if that Connect has already
		// happened, its List may have seen this wait and started none, so this one must go on.
		if b.connection.Load() == current {
			return false
		}
	}
	return false
}
