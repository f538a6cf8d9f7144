package crilog

import (
	"encoding/hex"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCursorFormat1(t *testing.T) {
	want := cursor{
		Version: countsRecords,
		Current: checkpoint{fileID{1, 2}, 3, position{fileID{4, 5}, 6, 7, [2]int64{8, 9}}},
		Rotated: checkpoint{fileID{10, 11}, 12, position{fileID{13, 14}, 15, 16, [2]int64{17, 18}}},
	}
	fixture, err := os.ReadFile("testdata/cursor-1.hex")
	require.NoError(t, err)
	stored, err := hex.DecodeString(strings.Join(strings.Fields(string(fixture)), ""))
	require.NoError(t, err)
	got, ok := decodeCursor(stored)
	require.True(t, ok)
	assert.Equal(t, want, got)

	for i := range stored {
		_, ok = decodeCursor(stored[:i])
		assert.False(t, ok, "cut at %d", i)
		stored[i]++
		_, ok = decodeCursor(stored)
		assert.False(t, ok, "changed at %d", i)
		stored[i]--
	}
}

func TestDamagedCursorLosesNothing(t *testing.T) {
	for name, damage := range map[string]func(string) error{
		"missing": os.Remove,
		"torn":    func(name string) error { return os.Truncate(name, 30) },
	} {
		t.Run(name, func(t *testing.T) {
			eachSpool(t, func(t *testing.T, r *rig) {
				r.maxSize = 1 << 20
				run := r.transcoder()
				r.print(stdout, numbered(0, 30_000))
				r.print(stdout, numbered(30_000, 30_010))
				r.drain(run, false)
				run.save()
				run.close()
				require.NoError(t, damage(r.cursorFile))
				r.print(stdout, numbered(30_010, 30_020))
				require.NoError(t, r.follow().Finish(t.Context()))
				r.requireExact()
			})
		})
	}
}

func TestAnotherContainersLogIsAppendedTo(t *testing.T) {
	eachSpool(t, func(t *testing.T, r *rig) {
		require.NoError(t, os.Mkdir(r.logDir+"/app", 0o700))
		r.append(r.log, []byte("2025-01-01T00:00:00Z stdout F same\n"))
		r.print(stdout, "same\n")
		require.NoError(t, r.follow().Finish(t.Context()))
		assert.Equal(t, "same\nsame\n", r.logged()[stdout])
	})
}

func TestDeletedSpoolFileRepeatsNothing(t *testing.T) {
	r := newRig(t, "json")
	run := r.transcoder()
	defer run.close()
	r.print(stdout, numbered(0, 10))
	r.rotateSpool()
	require.NoError(t, os.Chtimes(r.source.JSONFile+".1", time.Time{}, time.Now().Add(-time.Minute)))
	r.print(stdout, numbered(10, 20))
	r.drain(run, false)

	require.NoError(t, os.Remove(r.source.JSONFile))
	r.drain(run, false)
	r.print(stdout, numbered(20, 30))
	r.drain(run, true)
	r.requireExact()
}

func TestFloodIsBoundedAndCounted(t *testing.T) {
	const backlog = 64 << 10
	r := newRig(t, "plain")
	start := func() *transcoder {
		run := r.transcoder()
		run.spool.(*plainSpool).maxBacklog = backlog
		return run
	}
	r.print(stdout, numbered(0, 50_000))
	run := start()
	r.print(stdout, numbered(50_000, 51_000))
	r.drain(run, false)
	r.requireExact() // What was spooled in our absence is kept, however much.

	r.print(stdout, numbered(51_000, 100_000))
	for range 2 {
		_, err := run.step(false)
		require.NoError(t, err)
	}
	run.close() // A crash, with the gap behind it.
	run = start()
	defer run.close()
	r.drain(run, true)

	rest, found := strings.CutPrefix(r.logged()[stdout], numbered(0, 51_000))
	require.True(t, found)
	assert.Equal(t, numbered(100_000-strings.Count(rest, "\n"), 100_000), rest)
	assert.InDelta(t, backlog/2, len(rest), 16)
	assert.EqualValues(t, len(numbered(51_000, 100_000))-len(rest), r.lost.Load())
}

func TestEmptiedSpoolAndLog(t *testing.T) {
	eachSpool(t, func(t *testing.T, r *rig) {
		run := r.transcoder()
		r.print(stdout, numbered(0, 100))
		r.drain(run, false)
		require.NoError(t, os.Truncate(r.source.paths()[0], 0))
		require.NoError(t, os.Truncate(r.log, 0))
		r.print(stdout, "after\n")
		r.drain(run, false)
		run.close()
		r.print(stdout, "restart\n")
		require.NoError(t, r.follow().Finish(t.Context()))
		assert.Equal(t, "after\nrestart\n", r.logged()[stdout])
	})
}

func TestLossBeyondTheSpoolIsCounted(t *testing.T) {
	for _, down := range []bool{true, false} {
		r := newRig(t, "json")
		r.maxSize, r.maxFiles = 1, 3
		run := r.transcoder()
		r.print(stdout, "read\n")
		r.drain(run, false)
		if down {
			run.close()
		}
		for n := range 8 {
			r.print(stdout, numbered(n, n+1))
		}
		if down {
			run = r.transcoder()
		}
		r.drain(run, true)
		run.close()
		assert.Equal(t, "read\n"+numbered(5, 8), r.logged()[stdout])
		assert.Positive(t, r.lost.Load())
	}
}

func TestDamagedJSONCostsOnlyItself(t *testing.T) {
	r := newRig(t, "json")
	whole := r.jsonRecord(stdout, "torn\n")
	var lost int
	for cut := range len(whole) - 1 {
		r.append(r.source.JSONFile, whole[:cut])
		r.print(stdout, numbered(cut, cut+1))
		lost += cut
	}
	r.append(r.source.JSONFile, make([]byte, 3*readSize))
	r.print(stdout, "after zeros\n")
	require.NoError(t, r.follow().Finish(t.Context()))
	assert.Equal(t, r.sent[stdout].String(), r.logged()[stdout])
	assert.EqualValues(t, lost+3*readSize, r.lost.Load())
}
