package containerd

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"testing/synctest"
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

// virtualPipe works inside a synctest bubble, where the kernel's pipes would stop the clock.
type virtualPipe struct{ net.Conn }

func (virtualPipe) SyscallConn() (syscall.RawConn, error) { return nil, errors.ErrUnsupported }

// virtualPump returns the pump of a command that has ended, and the shim's end of its pipe.
func virtualPump(t *testing.T, to io.Writer) (*outputPump, net.Conn) {
	t.Helper()
	reader, writer := net.Pipe()
	t.Cleanup(func() { _ = reader.Close() })
	pump := newOutputPump(virtualPipe{reader}, to, func(context.Context) {})
	pump.processEnded()
	return pump, writer
}

func mustNotAbort(t *testing.T) context.CancelCauseFunc {
	return func(err error) { assert.NoError(t, err) }
}

func TestSlowReaderGetsAllOutputOfAnEndedCommand(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		printed := bytes.Repeat([]byte("x"), 60<<10)
		var got bytes.Buffer
		pump, shim := virtualPump(t, writerFunc(func(data []byte) (int, error) {
			time.Sleep(drainPatience + time.Second)
			return got.Write(data)
		}))
		// The pipe stays open, as if a background child held it.
		go func() { _, _ = shim.Write(printed) }()
		pump.run(t.Context(), mustNotAbort(t))
		assert.Equal(t, len(printed), got.Len())
	})
}

func TestOutputThatTheShimCopiesLateIsDelivered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var got bytes.Buffer
		pump, shim := virtualPump(t, &got)
		time.AfterFunc(drainPatience-drainSlice/2, func() {
			_, _ = io.WriteString(shim, "late")
			_ = shim.Close()
		})
		pump.run(t.Context(), mustNotAbort(t))
		assert.Equal(t, "late", got.String())
	})
}

func TestOutputOfAFrozenShimIsWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var got bytes.Buffer
		pump, shim := virtualPump(t, &got)
		// The shim answers at last, and copies just after that.
		pump.awaitShim = func(context.Context) {
			time.Sleep(time.Hour)
			time.AfterFunc(time.Millisecond, func() {
				_, _ = io.WriteString(shim, "late")
				_ = shim.Close()
			})
		}
		pump.run(t.Context(), mustNotAbort(t))
		assert.Equal(t, "late", got.String())
	})
}

func TestOutputThatARealPipeHoldsAtTheDeadlineIsRead(t *testing.T) {
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	defer reader.Close()
	defer writer.Close()
	_, err = writer.WriteString("held")
	require.NoError(t, err)
	require.NoError(t, reader.SetReadDeadline(time.Now()))
	buffer := make([]byte, 16)
	assert.Equal(t, "held", string(buffer[:readNow(reader, buffer)]))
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
