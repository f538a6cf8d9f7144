package crilog

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// script is a container that prints numbered lines.
type script struct {
	*rig
	follower *Follower
	lines    int
}

func newScript(t *testing.T) *script {
	r := newRig(t, "plain")
	r.print(stdout, "")
	r.print(stderr, "")
	return &script{rig: r, follower: r.follow()}
}

func (s *script) write(stream, lines int) {
	s.print(stream, numbered(s.lines, s.lines+lines))
	s.lines += lines
}

// runs prints runs of these many lines, to stdout and stderr alternately.
func (s *script) runs(lengths ...int) {
	for i, length := range lengths {
		for range length {
			s.write(i%2, 1)
		}
	}
}

// unseen keeps the watcher from looking, as a busy node does.
func (s *script) unseen(writes func()) {
	s.follower.manager.watcher.mu.Lock()
	defer s.follower.manager.watcher.mu.Unlock()
	writes()
}

// finish returns the log's lines, of both streams.
func (s *script) finish() string {
	require.NoError(s.t, s.follower.Finish(s.t.Context()))
	s.requireExact()
	text, err := os.ReadFile(s.log)
	require.NoError(s.t, err)
	var lines strings.Builder
	for line := range bytes.Lines(text) {
		r, _ := parseRecord(line)
		lines.Write(r.content)
	}
	return lines.String()
}

func TestOrderOfWritesSeenLate(t *testing.T) {
	s := newScript(t)
	var tapped bytes.Buffer
	result := s.follower.Tap(t.Context(), &tapped, &tapped)
	s.unseen(func() { s.runs(1, 1, 1, 1, 7, 2, 1, 30, 100, 1, 3) })
	s.unseen(func() { s.runs(0, 2, 5, 1, 1) })
	assert.Equal(t, numbered(0, s.lines), s.finish())
	require.NoError(t, <-result)
	assert.Equal(t, numbered(0, s.lines), tapped.String())
}

// Counting cannot place writes of unequal size. Only a snapshot at each change of stream can.
func TestOrderOfUnequalWritesSeenInTime(t *testing.T) {
	s := newScript(t)
	for i, lines := range []int{1, 9, 4, 1, 1, 20_000, 3, 2} {
		s.unseen(func() { s.write(i%2, lines) })
		require.Eventually(t, func() bool {
			return s.follower.order.ends()[i%2] == int64(s.sent[i%2].Len())
		}, patience, time.Millisecond)
	}
	assert.Equal(t, numbered(0, s.lines), s.finish())
}

func TestOnlyTheOtherStreamInterruptsThePause(t *testing.T) {
	s := newScript(t)
	w := s.follower.manager.watcher
	o := s.follower.manager.followers[s.follower][0].order
	state := func(writes func()) (switchWatches, counted [2]bool) {
		s.unseen(func() {
			writes()
			w.observe()
			for stream := range switchWatches {
				switchWatches[stream], counted[stream] = o.switchWatches[stream].on, o.countWatches[stream].on
			}
		})
		return switchWatches, counted
	}
	switchWatches, counted := state(func() { s.runs(floodWrites) })
	assert.Equal(t, [2]bool{false, true}, switchWatches)
	assert.Equal(t, [2]bool{false, true}, counted)
	switchWatches, counted = state(func() { s.runs(0, 1) })
	assert.Equal(t, [2]bool{true, false}, switchWatches)
	assert.Equal(t, [2]bool{true, true}, counted)
}

func TestLineIsPlacedWhereItEnds(t *testing.T) {
	s := newScript(t)
	s.unseen(func() {
		for n := range 5 {
			s.print(n%2, fmt.Sprint("line ", n))
			s.print(n%2, "\n")
		}
	})
	assert.Equal(t, numbered(0, 5), s.finish())
}

func TestOrderHoldsUntilTheKernelsQueueIsFull(t *testing.T) {
	setting, err := os.ReadFile("/proc/sys/fs/inotify/max_queued_events")
	require.NoError(t, err)
	limit, err := strconv.Atoi(strings.TrimSpace(string(setting)))
	require.NoError(t, err)
	writes := min(limit, maxSegments) / 2
	s := newScript(t)
	s.unseen(func() {
		for s.lines < writes+100 {
			s.runs(2, 1)
		}
	})
	assert.True(t, strings.HasPrefix(s.finish(), numbered(0, writes-10)))
}

func TestStuckReaderKeepsFewSegments(t *testing.T) {
	var o order
	q := o.newQueue()
	for n := range 4 * maxSegments {
		o.add(segment{stream: n % 2, end: int64(n + 1), writes: n % 3})
	}
	require.LessOrEqual(t, len(q.segments), maxSegments+3)
	assert.ElementsMatch(t, []segment{{stream: stdout, end: o.end[stdout]}, {stream: stderr, end: o.end[stderr]}}, q.segments[len(q.segments)-2:])
}
