package runtime

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/criserver/criserver/internal/backend/fake"
)

func TestALongStopInterruptsOnlyALatePauseContainersStartThatIsOld(t *testing.T) {
	for takes, wantAborted := range map[time.Duration]bool{interruptAfter / 2: false, 2 * interruptAfter: true} {
		on(t, fake.Containerd, func(t *testing.T, r *rig) {
			podID := r.runPod("pod")
			id := r.run(podID, "slow to stop", stubborn)
			stopped := make(chan error, 1)
			go func() { stopped <- r.tryStop(t.Context(), id, 60) }()
			time.Sleep(20 * time.Second)

			r.run(podID, "app", sleeper)
			var aborted atomic.Bool
			r.intercept(func(ctx context.Context, call string, do func() error) error {
				switch call {
				case "StartTask":
					time.Sleep(takes)
					assert.NoError(t, ctx.Err(), "the daemon has time to answer an abort")
				case "AbortStart":
					aborted.Store(true)
				}
				return do()
			})
			r.lull()
			time.Sleep(takes)
			assert.Equal(t, wantAborted, aborted.Load())
			assert.True(t, wantAborted || r.pauseRuns(podID))
			r.intercept(nil)
			assert.NoError(t, <-stopped)
		})
	}
}
