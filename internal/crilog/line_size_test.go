package crilog

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// shapes describes each record of the log by its stream, tag and length.
func (r *rig) shapes() []string {
	text, err := os.ReadFile(r.log)
	require.NoError(r.t, err)
	var shapes []string
	for line := range bytes.Lines(text) {
		fields := bytes.SplitN(line[:len(line)-1], []byte(" "), 4)
		shapes = append(shapes, fmt.Sprintf("%s %s %d", fields[1], fields[2], len(fields[3])))
	}
	return shapes
}

// digits is text in which a repeated or missing part shows.
func digits(length int) string {
	return strings.ReplaceAll(numbered(0, length/6+1), "\n", " ")[:length]
}

func TestLinesAreCutAtTheSameSizeInBothSpools(t *testing.T) {
	for _, maxLine := range []int{1000, 20_000, 2 * dockerPiece, readSize - 1, readSize, 300_000} {
		t.Run(fmt.Sprint(maxLine), func(t *testing.T) {
			eachSpool(t, func(t *testing.T, r *rig) {
				r.setMaxLine(maxLine)
				r.print(stdout, digits(maxLine)+"\n"+digits(2*maxLine+1)+"\n\n"+digits(maxLine+7))
				r.exit()
				require.NoError(t, r.follow().Finish(t.Context()))
				whole, piece := fmt.Sprint("stdout F ", maxLine), fmt.Sprint("stdout P ", maxLine)
				assert.Equal(t, []string{whole, piece, piece, "stdout F 1", "stdout F 0", piece, "stdout P 7"}, r.shapes())
				r.requireExact()
			})
		})
	}
}

func TestNoLimitEndsAtTheCeiling(t *testing.T) {
	eachSpool(t, func(t *testing.T, r *rig) {
		r.maxLine, r.longestLine = 0, LineCeiling
		r.print(stdout, strings.Repeat("x", LineCeiling+5)+"\n")
		require.NoError(t, r.follow().Finish(t.Context()))
		assert.Equal(t, []string{fmt.Sprint("stdout P ", LineCeiling), "stdout F 5"}, r.shapes())
	})
}

func TestUnfinishedLineStaysWholeAndHoldsUpNothing(t *testing.T) {
	eachSpool(t, func(t *testing.T, r *rig) {
		r.maxSize = 1 // Docker begins a file for each print.
		r.setMaxLine(1 << 20)
		run := r.transcoder()
		for range 3 {
			r.print(stdout, digits(100_000))
			r.print(stderr, "meanwhile\n")
			r.drain(run, false)
			run.close()
			run = r.transcoder()
		}
		defer run.close()
		assert.Equal(t, []string{"stderr F 9", "stderr F 9", "stderr F 9"}, r.shapes())
		r.print(stdout, "\n")
		r.drain(run, false)
		assert.Equal(t, "stdout F 300000", r.shapes()[3])
		r.requireExact()
	})
}

func TestLongLineOutlivesAFailedWrite(t *testing.T) {
	eachSpool(t, func(t *testing.T, r *rig) {
		r.setMaxLine(1 << 20)
		run := r.transcoder()
		defer run.close()
		r.print(stdout, digits(200_000))
		r.drain(run, false)
		r.print(stdout, "\n"+strings.Repeat("y", 50_000))

		full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
		require.NoError(t, err)
		defer full.Close()
		log := run.log.file
		run.log.file = full
		for range 2 {
			_, err = run.step(false)
			require.ErrorContains(t, err, "no space")
		}
		run.log.file = log
		r.print(stdout, "\n")
		r.drain(run, false)
		assert.Equal(t, []string{"stdout F 200000", "stdout F 50000"}, r.shapes())
		r.requireExact()
	})
}

func TestLostCursorFindsAJoinedLine(t *testing.T) {
	r := newRig(t, "json")
	r.setMaxLine(1 << 20)
	run := r.transcoder()
	r.print(stderr, digits(40_000))
	r.print(stdout, "first\n"+digits(200_000)+"\n")
	r.drain(run, false)
	run.close()
	require.NoError(t, os.Remove(r.cursorFile))
	r.print(stderr, "\n")
	require.NoError(t, r.follow().Finish(t.Context()))
	r.requireExact()
}

func TestHeldLineThatDockerDeletedIsCounted(t *testing.T) {
	r := newRig(t, "json")
	r.maxSize, r.maxFiles = 1, 2
	r.setMaxLine(1 << 20)
	run := r.transcoder()
	for range 3 {
		r.print(stdout, digits(dockerPiece))
		r.drain(run, false)
	}
	run.close()
	require.NoError(t, r.follow().Finish(t.Context()))
	assert.Equal(t, []string{fmt.Sprint("stdout P ", 2*dockerPiece)}, r.shapes())
	assert.EqualValues(t, dockerPiece, r.lost.Load())
}

// An earlier release was killed with two of Docker's records counted in its cursor, and a third only in the log.
func TestJSONSpoolResumesFromFormat1(t *testing.T) {
	r := newRig(t, "json")
	run := r.transcoder()
	r.print(stdout, "one\n"+digits(dockerPiece))
	r.drain(run, false)
	saved, err := run.checkpoint()
	require.NoError(t, err)
	r.print(stderr, "three\n")
	r.drain(run, false)
	run.close()
	saved.At = position{File: saved.At.File, Skip: 2, Streams: [2]int64{99_999, 77}}
	require.NoError(t, cursor{Version: countsRecords, Current: saved}.save(r.cursorFile))

	r.print(stdout, digits(3000)+"\n")
	r.print(stderr, "four\n")
	r.setMaxLine(1000)
	require.NoError(t, r.follow().Finish(t.Context()))
	r.requireExact()
}

func TestCursorFormat2(t *testing.T) {
	fixture, err := os.ReadFile("testdata/cursor-2.hex")
	require.NoError(t, err)
	stored, err := hex.DecodeString(strings.Join(strings.Fields(string(fixture)), ""))
	require.NoError(t, err)
	got, ok := decodeCursor(stored)
	require.True(t, ok)
	assert.Equal(t, cursor{
		Version: countsBytes,
		Current: checkpoint{fileID{1, 2}, 3, position{fileID{4, 5}, 6, 7, [2]int64{-8, 9}}},
		Rotated: checkpoint{fileID{10, 11}, 12, position{fileID{13, 14}, 15, 16, [2]int64{17, -18}}},
	}, got)

	got.Version++
	_, ok = decodeCursor(got.encode())
	assert.False(t, ok, "a later version is not guessed at")
}
