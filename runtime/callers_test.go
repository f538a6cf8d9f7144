package runtime

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/errclass"
)

// These tests are about callers that time out, cancel or repeat a call while one of its steps is slow.

// A slowStep keeps each call of one step waiting until release.
type slowStep struct {
	calls   atomic.Int32
	release func()
}

// slowAfter lets a step take effect, and holds its answer back.
func (r *rig) slowAfter(name string) *slowStep {
	return r.slow(name, func(wait func(), do func() error) error {
		defer wait()
		return do()
	})
}

// slowBefore holds a step back before it has any effect.
func (r *rig) slowBefore(name string) *slowStep {
	return r.slow(name, func(wait func(), do func() error) error {
		wait()
		return do()
	})
}

func (r *rig) slow(name string, order func(wait func(), do func() error) error) *slowStep {
	released := make(chan struct{})
	step := &slowStep{release: sync.OnceFunc(func() { close(released) })}
	r.t.Cleanup(step.release)
	r.intercept(func(ctx context.Context, call string, do func() error) error {
		if call != name {
			return do()
		}
		step.calls.Add(1)
		// A real request fails if its context has ended by then.
		return errors.Join(order(func() { <-released }, do), ctx.Err())
	})
	return step
}

// A creation is a RunPodSandbox or CreateContainer that can be sent again and again.
type creation struct {
	send func(context.Context) (id string, err error)
	// step is the one to hold, and stage the word for it in a timeout's error.
	step, stage string
	// listed counts such objects in the lists, and held counts what the step has made.
	listed, held func() int
}

func onEachCreation(t *testing.T, test func(*testing.T, *rig, creation)) {
	t.Run("RunPodSandbox", func(t *testing.T) {
		onBoth(t, func(t *testing.T, r *rig) {
			test(t, r, creation{
				send: func(ctx context.Context) (string, error) { return r.tryRunPod(ctx, "pod", sharedPID) },
				step: "CNIAdd", stage: "CNI",
				listed: func() int { return len(r.pods()) },
				held:   r.addressesInUse,
			})
		})
	})
	t.Run("CreateContainer", func(t *testing.T) {
		onBoth(t, func(t *testing.T, r *rig) {
			podID := r.runPod("pod")
			pauses := len(r.daemon.Containers())
			test(t, r, creation{
				send: func(ctx context.Context) (string, error) { return r.tryCreate(ctx, podID, "app", sleeper) },
				step: "Create", stage: r.service().traits.Name,
				listed: func() int { return len(r.containers()) },
				held:   func() int { return len(r.daemon.Containers()) - pauses },
			})
		})
	})
}

func (r *rig) addressesInUse() (count int) {
	r.node.with(func() { count = len(r.node.leases) })
	return count
}

func (c creation) timeOut(t *testing.T) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	_, err := c.send(ctx)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.ErrorContains(t, err, c.stage)
}

// cancelAt makes a call, and cancels it while it waits for the step. As with gRPC, the caller does not wait for the answer.
func cancelAt(t *testing.T, step *slowStep, send func(context.Context) error) (result <-chan error) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	answer := make(chan error, 1)
	go func() { answer <- send(ctx) }()
	synctest.Wait()
	assert.EqualValues(t, 1, step.calls.Load())
	cancel()
	synctest.Wait()
	return answer
}

func TestARetryJoinsTheAttemptThatTimedOut(t *testing.T) {
	onEachCreation(t, func(t *testing.T, r *rig, c creation) {
		step := r.slowAfter(c.step)
		c.timeOut(t)
		c.timeOut(t)
		assert.Zero(t, c.listed(), "what no caller has seen is not listed")

		step.release()
		id, err := c.send(t.Context())
		require.NoError(t, err)
		assert.EqualValues(t, 1, step.calls.Load(), "the work is done once")
		assert.Equal(t, 1, c.listed())

		_, err = c.send(t.Context())
		require.ErrorIs(t, err, errclass.Exists)
		assert.ErrorContains(t, err, id)
		assert.Equal(t, 1, c.listed())
	})
}

func TestACancelledCreationLeaksNothing(t *testing.T) {
	onEachCreation(t, func(t *testing.T, r *rig, c creation) {
		step := r.slowAfter(c.step)
		result := cancelAt(t, step, func(ctx context.Context) error {
			_, err := c.send(ctx)
			return err
		})
		require.Equal(t, 1, c.held())
		step.release()
		require.ErrorIs(t, <-result, context.Canceled)
		r.settle()
		assert.Zero(t, c.held())
		assert.Zero(t, c.listed())
		r.audit()

		_, err := c.send(t.Context())
		require.NoError(t, err, "the name is free again")
	})
}

func TestATimedOutCreationThatIsNeverRetriedLeaksNothing(t *testing.T) {
	onEachCreation(t, func(t *testing.T, r *rig, c creation) {
		step := r.slowAfter(c.step)
		c.timeOut(t)
		require.Equal(t, 1, c.held())
		step.release()
		r.settle()
		assert.Zero(t, c.held())
		assert.Zero(t, c.listed())
		r.audit()
	})
}

func TestACancelledStartIsFinished(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		id := r.create(r.runPod("pod"), "app", sleeper)
		step := r.slowBefore("StartTask")
		cancelAt(t, step, func(ctx context.Context) error { return r.tryStart(ctx, id) })
		step.release()
		synctest.Wait()
		assert.Equal(t, running, r.status(id).GetState())
		assert.EqualValues(t, 1, r.daemon.Containers()[id].Runs)
		r.audit()
	})
}
