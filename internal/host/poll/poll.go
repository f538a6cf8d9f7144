// Package poll waits for conditions of which neither the kernel nor a daemon gives notice.
package poll

import (
	"context"
	"math"
	"time"
)

// A Pace is the pause between two checks. It starts at First, and doubles up to Longest.
type Pace struct{ First, Longest time.Duration }

// Quick suits a check that is cheap, and that usually succeeds within a millisecond.
var Quick = Pace{100 * time.Microsecond, 10 * time.Millisecond}

// Every returns a constant pace.
func Every(pause time.Duration) Pace { return Pace{pause, pause} }

// For reports whether done came true before ctx ended and before the pauses added up to limit. It counts
// the pauses that it asked for, not the time that passed, so a starved or frozen server does not give up early.
func (p Pace) For(ctx context.Context, limit time.Duration, done func() bool) bool {
	for pause := p.First; !done(); pause = min(2*pause, p.Longest) {
		if limit <= 0 || ctx.Err() != nil {
			return false
		}
		select {
		case <-ctx.Done():
			return false
		case <-time.After(pause):
			limit -= pause
		}
	}
	return true
}

// Until returns nil once done is true, or the cause of ctx's end.
func (p Pace) Until(ctx context.Context, done func() bool) error {
	if p.For(ctx, math.MaxInt64, done) {
		return nil
	}
	return context.Cause(ctx)
}
