package cgroup

import (
	"os"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
)

// countingPrimer also returns a function that lets time pass, and says how often the lock was taken since it last did.
func countingPrimer(failure error) (*Primer, func(time.Duration) int) {
	var taken atomic.Int64
	primer := &Primer{helps: true, crowd: 3, takeLock: func() error {
		taken.Add(1)
		return failure
	}}
	return primer, func(wait time.Duration) int {
		time.Sleep(wait)
		synctest.Wait()
		return int(taken.Swap(0))
	}
}

func TestStartsShareOnePrimerThatEndsWithTheLast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		primer, takenIn := countingPrimer(nil)
		assert.Zero(t, takenIn(time.Second))
		first, second := primer.Begin(), primer.Begin()
		assert.Equal(t, 1, takenIn(0))
		assert.Equal(t, 5, takenIn(5*primeEvery))
		first()
		first()
		assert.Equal(t, 5, takenIn(5*primeEvery))
		second()
		assert.Zero(t, takenIn(time.Second))
	})
}

func TestACrowdOfStartsIsNotPrimed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		primer, takenIn := countingPrimer(nil)
		primer.Begin()
		assert.Equal(t, 1, takenIn(0))
		primer.Begin()
		primer.Begin()
		assert.Zero(t, takenIn(time.Second))

		end := primer.Begin()
		assert.Equal(t, 1, takenIn(0), "a later start is primed")
		end()
		assert.Zero(t, takenIn(time.Second))
	})
}

func TestAHungStartDoesNotKeepThePrimerRunning(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		primer, takenIn := countingPrimer(nil)
		defer primer.Begin()()
		assert.InDelta(t, int(primeFor/primeEvery), takenIn(time.Hour), 1)

		end := primer.Begin()
		assert.Equal(t, 1, takenIn(0), "a later start is primed")
		end()
		assert.Zero(t, takenIn(time.Hour))
	})
}

func TestThePrimerTriesOnceForEachStartWhereItIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		primer, takenIn := countingPrimer(os.ErrPermission)
		for range 2 {
			end := primer.Begin()
			assert.Equal(t, 1, takenIn(time.Second))
			end()
		}
	})
}

func TestNothingIsPrimedOnAKernelWithoutTheWait(t *testing.T) {
	assert.True(t, favorsMoves(&mountinfo.Info{VFSOptions: "rw,nsdelegate,favordynmods,memory_recursiveprot"}))
	assert.False(t, favorsMoves(&mountinfo.Info{VFSOptions: "rw,nsdelegate"}))
	synctest.Test(t, func(t *testing.T) {
		primer, takenIn := countingPrimer(nil)
		primer.helps = false
		defer primer.Begin()()
		assert.Zero(t, takenIn(time.Second))
	})
}

func TestBeginAndEndDoNotWaitForTheLock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		free := make(chan struct{})
		primer := &Primer{helps: true, crowd: 3, takeLock: func() error {
			<-free
			return nil
		}}
		began := time.Now()
		end := primer.Begin()
		synctest.Wait()
		end()
		primer.Begin()()
		assert.Zero(t, time.Since(began))
		close(free)
		time.Sleep(primeEvery)
	})
}
