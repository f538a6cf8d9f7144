package runtime

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/fake"
)

// Usage makes the rig's backend a backend.SandboxMeter.
func (b checkedBackend) Usage(ctx context.Context, _ backend.Ref) (backend.Usage, error) {
	return backend.Usage{}, b.server.step(ctx, "Usage", func() error { return nil })
}

func TestAShimThatHangsDelaysTheFiguresOnlyOnce(t *testing.T) {
	on(t, fake.Containerd, func(t *testing.T, r *rig) {
		podID, _ := r.runningPod("hung", sandboxedHandler)
		r.run(podID, "second", sleeper)
		scrape := func() (answered int, took time.Duration) {
			began := time.Now()
			for _, c := range r.service().Pods()[0].Containers {
				if _, err := c.AskSandbox(); err == nil {
					answered++
				}
			}
			return answered, time.Since(began)
		}
		var open atomic.Int64
		thaw := make(chan struct{})
		r.intercept(func(ctx context.Context, call string, do func() error) error {
			if call == "Usage" {
				assert.EqualValues(t, 1, open.Add(1), "one request is open at a time")
				defer open.Add(-1)
				select {
				case <-thaw:
				case <-ctx.Done():
					return ctx.Err()
				}
			}
			return do()
		})

		for _, want := range []time.Duration{sandboxPatience, 0, 0} {
			answered, took := scrape()
			assert.Zero(t, answered)
			assert.Equal(t, want, took)
			time.Sleep(17 * time.Minute) // A background request has timed out too by then.
		}
		close(thaw)
		synctest.Wait()
		answered, _ := scrape()
		assert.Equal(t, 2, answered)
	})
}
