package stats

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const patience = 30 * time.Second

// layerOf makes a layer with many names but one file, which is quick to make and as slow to walk.
func layerOf(t *testing.T, names int) string {
	dir := t.TempDir()
	first := filepath.Join(dir, "0")
	require.NoError(t, os.WriteFile(first, make([]byte, 8192), 0o600))
	for n := 1; n < names; n++ {
		require.NoError(t, os.Link(first, filepath.Join(dir, fmt.Sprint(n))))
	}
	return dir
}

func run(t *testing.T, c *Collector) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		c.Run(ctx)
	}()
	t.Cleanup(func() {
		cancel()
		<-done
	})
}

func layerStats(c *Collector, id string) *runtimeapi.FilesystemUsage {
	return c.Container(Container{Status: &runtimeapi.ContainerStatus{Id: id}}).GetWritableLayer()
}

func awaitCount(t *testing.T, c *Collector, id string) {
	require.Eventually(t, func() bool { return layerStats(c, id).GetInodesUsed().GetValue() > 0 }, patience, time.Millisecond)
}

func TestLayersAreCountedWhenPollsOutlastTheirInterval(t *testing.T) {
	c := New(Options{DiskBudget: 1})
	c.pollEvery = time.Nanosecond
	c.Track("exited", 0, layerOf(t, 1))
	run(t, c)
	awaitCount(t, c, "exited")
}

func TestExitedLayerIsCountedOnce(t *testing.T) {
	c, dir := New(Options{DiskBudget: 1}), layerOf(t, 1)
	c.pollEvery = time.Millisecond
	c.Track("exited", 0, dir)
	fresh := layerStats(c, "exited")
	assert.Zero(t, fresh.GetUsedBytes().GetValue())
	assert.Positive(t, fresh.GetTimestamp())
	assert.DirExists(t, fresh.GetFsId().GetMountpoint())
	assert.Positive(t, c.StalestAge())

	run(t, c)
	awaitCount(t, c, "exited")
	counted := layerStats(c, "exited")
	assert.Greater(t, counted.GetTimestamp(), fresh.GetTimestamp())
	assert.Zero(t, c.StalestAge())
	bytes, inodes := c.LayerTotals()
	assert.Equal(t, counted.GetUsedBytes().GetValue(), bytes)
	assert.EqualValues(t, 2, inodes)

	c.Track("exited", 0, dir)
	c.Track("exited", 0, "")
	c.Track("later", 0, layerOf(t, 1))
	awaitCount(t, c, "later")
	assert.Equal(t, counted.GetTimestamp(), layerStats(c, "exited").GetTimestamp())

	c.Forget("exited")
	_, inodes = c.LayerTotals()
	assert.EqualValues(t, 2, inodes)
}

func TestHugeLayerStarvesNoOther(t *testing.T) {
	hugeDir := layerOf(t, 20_000)
	var w worker
	huge := []*layer{newLayer(hugeDir), newLayer(hugeDir)}
	huge[0].markChanged(true)
	small := newLayer(layerOf(t, 1))
	for _, l := range append(huge, small) {
		w.enqueue(l)
	}
	for small.queued {
		require.True(t, w.runSlice())
	}
	assert.True(t, huge[0].queued && huge[1].queued)
	assert.Negative(t, w.credit)

	huge[0].drop()
	assert.Nil(t, huge[0].walk)
	for huge[1].queued {
		require.True(t, w.runSlice())
	}
	usage, _ := huge[1].lastCount()
	assert.EqualValues(t, 2, usage.Inodes)
}

func TestBusyLayerGoesFirst(t *testing.T) {
	var w worker
	var last *layer
	dir := layerOf(t, 1)
	for range 110 {
		last = newLayer(dir)
		w.enqueue(last)
	}
	last.markChanged(true)
	w.enqueue(last)
	for last.queued {
		require.True(t, w.runSlice())
	}
	assert.Greater(t, len(w.queues[quietQueue]), 100)
}

func TestChangeDuringAWalkBringsAnother(t *testing.T) {
	l := newLayer(layerOf(t, 1))
	require.True(t, l.count(time.Time{}))
	l.markChanged(false)
	require.False(t, l.count(time.Now().Add(patience)))
	changed, _ := l.due()
	assert.True(t, changed)
}

func TestSpentBudgetStopsTheWalk(t *testing.T) {
	c := New(Options{DiskBudget: 1e-5})
	c.pollEvery = time.Millisecond
	c.Track("huge", 0, layerOf(t, 20_000))
	ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	c.Run(ctx)
	assert.Zero(t, layerStats(c, "huge").GetInodesUsed().GetValue())
	c.Forget("huge")
}
