package docker

import (
	"bytes"
	"io"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestBufferTakesWhatIsInFlightOnceTheProcessEnds(t *testing.T) {
	backlogs := 0
	buffer := newOutputBuffer(func() { backlogs++ })
	sent := make([]byte, backlogBytes+2*inFlightBytes)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(sent)
	running := backlogBytes + inFlightBytes

	_, err := buffer.Write(sent[:running])
	require.NoError(t, err)
	written := make(chan error)
	go func() {
		_, err := buffer.Write(sent[running:])
		written <- err
	}()
	buffer.processEnded()
	require.NoError(t, receive(t, written), "with no reader")
	buffer.finish(io.EOF)

	got, err := io.ReadAll(buffer)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(sent, got))
	assert.Equal(t, 1, backlogs)
}

func TestFullBufferHoldsItsWriterUntilAborted(t *testing.T) {
	buffer := newOutputBuffer(func() {})
	_, err := buffer.Write(make([]byte, backlogBytes+inFlightBytes))
	require.NoError(t, err)
	written := make(chan error)
	go func() {
		_, err := buffer.Write([]byte("more"))
		written <- err
	}()
	buffer.abort()
	require.ErrorIs(t, receive(t, written), io.ErrClosedPipe)
	_, err = buffer.Read(make([]byte, 1))
	assert.ErrorIs(t, err, io.ErrClosedPipe)
}
