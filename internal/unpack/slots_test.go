package unpack

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSlotsAreFair(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := &slots{limit: 3}
		var large, small share
		ask := func(of *share) *slot {
			s := all.newSlot(of)
			go func() { _ = s.acquire(t.Context()) }()
			synctest.Wait()
			return s
		}
		first, second, _, fourth := ask(&large), ask(&large), ask(&large), ask(&large)
		assert.False(t, fourth.held, "the limit holds")
		own, further := ask(&small), ask(&small)
		assert.True(t, own.held, "a pull always gets one")
		assert.False(t, further.held)

		first.release()
		assert.False(t, fourth.held || further.held, "the limit is still reached")
		ask(&share{}).release()
		own.release()
		assert.True(t, further.held, "the pull that has fewer comes first")
		assert.False(t, fourth.held)
		second.release()
		assert.True(t, fourth.held)
	})
}

func TestWaitsEndWithTheirContext(t *testing.T) {
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	all, pull := &slots{limit: 1}, &share{}
	held := all.newSlot(pull)
	require.NoError(t, held.acquire(t.Context()))
	require.ErrorIs(t, all.newSlot(pull).acquire(ended), context.Canceled)
	held.release()
	assert.Zero(t, all.used)

	var locks Locks
	require.NoError(t, locks.Lock(t.Context(), "a"))
	require.ErrorIs(t, locks.Lock(ended, "a"), context.Canceled)
	assert.True(t, locks.tryLock("b"))
	locks.Unlock("a")
	assert.True(t, locks.tryLock("a"))
}
