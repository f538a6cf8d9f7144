package containerd

import (
	"bytes"
	"context"
	"io"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(data []byte) (int, error) { return f(data) }

// pumpAfterExit runs a pump whose command has ended, while a background child still holds the pipe.
func pumpAfterExit(t *testing.T, to io.Writer, fill func(*os.File)) error {
	t.Helper()
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	defer reader.Close()
	defer writer.Close()
	fill(writer)
	ctx, abort := context.WithCancelCause(t.Context())
	defer abort(nil)
	pump := newOutputPump(reader, to, func(context.Context) {})
	pump.processEnded()
	pump.run(ctx, abort)
	return context.Cause(ctx)
}

func TestSlowReaderGetsAllOutputOfAnEndedCommand(t *testing.T) {
	printed := bytes.Repeat([]byte("x"), 60<<10)
	var got bytes.Buffer
	slow := writerFunc(func(data []byte) (int, error) {
		time.Sleep(drainPatience + 50*time.Millisecond)
		return got.Write(data)
	})
	require.NoError(t, pumpAfterExit(t, slow, func(pipe *os.File) {
		_, err := pipe.Write(printed)
		require.NoError(t, err)
	}))
	assert.Equal(t, len(printed), got.Len())
}

func TestOutputThatTheShimCopiesLateIsDelivered(t *testing.T) {
	var got bytes.Buffer
	require.NoError(t, pumpAfterExit(t, &got, func(pipe *os.File) {
		time.AfterFunc(600*time.Millisecond, func() {
			_, _ = pipe.WriteString("late")
			_ = pipe.Close()
		})
	}))
	assert.Equal(t, "late", got.String())
}

func TestOutputOfAFrozenShimIsWaitedFor(t *testing.T) {
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	defer reader.Close()
	var got bytes.Buffer
	// The shim answers at last, and copies just after that.
	pump := newOutputPump(reader, &got, func(context.Context) {
		time.Sleep(drainPatience)
		_, _ = writer.WriteString("late")
		_ = writer.Close()
	})
	pump.processEnded()
	pump.run(t.Context(), func(error) {})
	assert.Equal(t, "late", got.String())
}

func TestTalkativeBackgroundChildIsCutOff(t *testing.T) {
	var got bytes.Buffer
	require.NoError(t, pumpAfterExit(t, &got, func(pipe *os.File) {
		go func() {
			for err := error(nil); err == nil; {
				_, err = pipe.Write(make([]byte, 4096))
			}
		}()
	}))
	assert.Less(t, got.Len(), 2*drainBytes)
}

func TestUndeliveredOutputFailsTheCommand(t *testing.T) {
	broken := writerFunc(func([]byte) (int, error) { return 0, io.ErrClosedPipe })
	assert.ErrorIs(t, pumpAfterExit(t, broken, func(pipe *os.File) {
		_, err := pipe.WriteString("x")
		require.NoError(t, err)
	}), io.ErrClosedPipe)
}
