package crilog

import (
	"bytes"
	"context"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/errclass"
)

func TestTapGetsRawOutputFromNowOn(t *testing.T) {
	r := newRig(t, "plain")
	f := r.follow()
	r.print(stdout, "before\n")
	reader, writer := io.Pipe()
	var errs bytes.Buffer
	result := f.Tap(t.Context(), writer, &errs)
	r.print(stdout, "prompt> ")
	prompt := make([]byte, 8)
	_, err := io.ReadFull(reader, prompt)
	require.NoError(t, err)
	assert.Equal(t, "prompt> ", string(prompt))

	r.print(stderr, "last words")
	require.NoError(t, f.Finish(t.Context()))
	require.NoError(t, <-result)
	assert.Equal(t, "last words", errs.String())
	require.NoError(t, <-f.Tap(t.Context(), io.Discard, nil))
}

func TestSlowTapNeitherStallsTheLogNorMissesOutput(t *testing.T) {
	r := newRig(t, "plain")
	f := r.follow()
	reader, writer := io.Pipe()
	result := f.Tap(t.Context(), writer, nil)
	r.print(stdout, numbered(0, 200_000))
	require.NoError(t, f.Finish(t.Context()))
	r.requireExact()

	go func() { _ = writer.CloseWithError(<-result) }()
	got, err := io.ReadAll(reader)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(r.sent[stdout].Bytes(), got))
}

func TestBlockedTapEndsWithItsContext(t *testing.T) {
	r := newRig(t, "plain")
	reader, writer := io.Pipe()
	ctx, cancel := context.WithCancel(t.Context())
	result := r.follow().Tap(ctx, writer, nil)
	r.print(stdout, "never all read\n")
	_, err := reader.Read(make([]byte, 1))
	require.NoError(t, err)
	cancel()
	require.ErrorIs(t, <-result, context.Canceled)
	require.NoError(t, reader.Close())
}

func TestTapTooFarBehindIsGivenUp(t *testing.T) {
	r := newRig(t, "plain")
	f := r.follow()
	result := f.Tap(t.Context(), io.Discard, nil)
	far := position{Streams: [2]int64{maxTapLag + 1}}
	assert.Equal(t, far, f.taps.trimLimit(far))
	r.print(stdout, "more\n")
	require.ErrorIs(t, <-result, errclass.Exhausted)
}
