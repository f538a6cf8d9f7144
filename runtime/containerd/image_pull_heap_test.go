package containerd

import (
	"runtime/debug"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestHeapIsTightOnlyWhilePullsRun(t *testing.T) {
	current := func() int {
		percent := debug.SetGCPercent(100)
		debug.SetGCPercent(percent)
		return percent
	}
	defer debug.SetGCPercent(current())
	for usual, during := range map[int]int{100: pullGCPercent, 5: 5, -1: -1} {
		debug.SetGCPercent(usual)
		var heap heapSetting
		heap.enter()
		heap.enter()
		heap.leave()
		assert.Equal(t, during, current())
		heap.leave()
		assert.Equal(t, usual, current())
	}
}
