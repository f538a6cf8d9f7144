package poll

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestPausesDoubleUpToTheLongest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		var checks []int
		assert.NoError(t, Pace{time.Second, 3 * time.Second}.Until(t.Context(), func() bool {
			checks = append(checks, int(time.Since(began).Seconds()))
			return len(checks) == 5
		}))
		assert.Equal(t, []int{0, 1, 3, 6, 9}, checks)
	})
}

func TestASlowCheckUsesUpNoPatience(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		checks := 0
		assert.False(t, Every(time.Second).For(t.Context(), 3*time.Second, func() bool {
			time.Sleep(time.Hour)
			checks++
			return false
		}))
		assert.Equal(t, 4, checks)
	})
}

func TestAPauseEndsWithTheContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		began := time.Now()
		assert.ErrorIs(t, Every(time.Hour).Until(ctx, func() bool { return false }), context.DeadlineExceeded)
		assert.Equal(t, time.Second, time.Since(began))
	})
}
