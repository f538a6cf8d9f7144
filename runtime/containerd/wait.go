package containerd

import (
	"context"
	"math"
	"time"
)

const forever time.Duration = math.MaxInt64

// poll reports whether a condition came true while we slept for limit in all. It adds up the sleeps
// that it asked for, so a spell in which we did not run uses up no patience.
func poll(ctx context.Context, limit time.Duration, condition func() bool) bool {
	for pause := 100 * time.Microsecond; !condition(); pause = min(2*pause, 10*time.Millisecond) {
		if ctx.Err() != nil || limit <= 0 {
			return false
		}
		time.Sleep(pause)
		limit -= pause
	}
	return true
}

// waitFor returns once a condition holds, or ctx ends.
func waitFor(ctx context.Context, condition func() bool) error {
	if poll(ctx, forever, condition) {
		return nil
	}
	return context.Cause(ctx)
}
