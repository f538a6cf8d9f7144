package lifecycle_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/lifecycle"
)

const (
	patience  = 20 * time.Second
	buildTime = 5 * time.Second
)

// factory builds slowly, on the bubble's clock, and counts.
type factory struct {
	table                    *lifecycle.Names
	built, committed, undone atomic.Int32
	commitErr                error
}

func (f *factory) create(ctx context.Context, digest string) (string, error) {
	return f.table.Create(ctx, "thing", digest, func(attempt *lifecycle.Attempt) (string, error) {
		id := fmt.Sprint("id-", f.built.Add(1))
		attempt.OnFailure(func(context.Context) { f.undone.Add(1) })
		attempt.Stage("waiting for paint to dry")
		time.Sleep(buildTime)
		if err := cmp.Or(attempt.AwaitCaller(), f.commitErr); err != nil {
			return "", err
		}
		f.committed.Add(1)
		return id, nil
	})
}

func (f *factory) timeOut(t *testing.T, digest string) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	_, err := f.create(ctx, digest)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.ErrorContains(t, err, "waiting for paint to dry")
	require.NoError(t, ctx.Err(), "the stage must be sent while the caller still listens")
}

func (f *factory) counts() [3]int32 {
	synctest.Wait()
	return [3]int32{f.built.Load(), f.committed.Load(), f.undone.Load()}
}

func inBubble(t *testing.T, test func(*testing.T, *factory)) {
	synctest.Test(t, func(t *testing.T) { test(t, &factory{table: lifecycle.NewNames(patience)}) })
}

func TestRetryGetsTheFirstAttempt(t *testing.T) {
	for _, gap := range []time.Duration{0, buildTime + patience/2} {
		inBubble(t, func(t *testing.T, f *factory) {
			f.timeOut(t, "same")
			time.Sleep(gap)
			id, err := f.create(t.Context(), "same")
			require.NoError(t, err)
			assert.Equal(t, "id-1", id)
			assert.Equal(t, [3]int32{1, 1, 0}, f.counts())

			_, err = f.create(t.Context(), "same")
			require.ErrorIs(t, err, errclass.Exists)
			require.ErrorContains(t, err, "id-1")
		})
	}
}

func TestUnclaimedAttemptIsUndone(t *testing.T) {
	inBubble(t, func(t *testing.T, f *factory) {
		f.timeOut(t, "same")
		time.Sleep(buildTime + patience)
		assert.Equal(t, [3]int32{1, 0, 1}, f.counts())
		id, err := f.create(t.Context(), "same")
		require.NoError(t, err)
		assert.Equal(t, "id-2", id)
	})
}

func TestCancelledAttemptIsUndoneAtOnce(t *testing.T) {
	inBubble(t, func(t *testing.T, f *factory) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		_, err := f.create(ctx, "same")
		require.ErrorIs(t, err, context.Canceled)
		time.Sleep(buildTime)
		assert.Equal(t, [3]int32{1, 0, 1}, f.counts())
	})
}

func TestDifferentRequestReplacesOnlyADesertedAttempt(t *testing.T) {
	inBubble(t, func(t *testing.T, f *factory) {
		f.timeOut(t, "old")
		time.AfterFunc(buildTime, func() {
			_, err := f.create(t.Context(), "third")
			assert.ErrorIs(t, err, errclass.Exists)
		})
		id, err := f.create(t.Context(), "new")
		require.NoError(t, err)
		assert.Equal(t, "id-2", id)
		assert.Equal(t, [3]int32{2, 1, 1}, f.counts())
	})
}

func TestFailedCommitIsUndoneAndFreesTheName(t *testing.T) {
	inBubble(t, func(t *testing.T, f *factory) {
		f.commitErr = errors.New("disk full")
		_, err := f.create(t.Context(), "same")
		require.ErrorIs(t, err, f.commitErr)
		f.commitErr = nil
		_, err = f.create(t.Context(), "same")
		require.NoError(t, err)
		assert.Equal(t, [3]int32{2, 1, 1}, f.counts())
	})
}

func TestRestoredNameIsAdoptedOnceAndReleasedByItsOwner(t *testing.T) {
	inBubble(t, func(t *testing.T, f *factory) {
		f.table.Restore("thing", "earlier", "same", false)
		_, err := f.create(t.Context(), "other")
		require.ErrorIs(t, err, errclass.Exists)
		id, err := f.create(t.Context(), "same")
		require.NoError(t, err)
		assert.Equal(t, "earlier", id)

		f.table.Release("thing", "someone else")
		_, err = f.create(t.Context(), "same")
		require.ErrorIs(t, err, errclass.Exists)
		f.table.Release("thing", "earlier")
		_, err = f.create(t.Context(), "same")
		require.NoError(t, err)
	})
}
