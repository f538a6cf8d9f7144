package docker

import (
	"bytes"
	"io"
	"sync"
)

const (
	// backlogBytes in the buffer show that the reader is slower than the process.
	backlogBytes = 256 << 10
	// inFlightBytes is more than Docker, the shim and their pipes hold of a process's output.
	inFlightBytes = 4 << 20
)

// outputBuffer stands between Docker and a slow reader. Two seconds after a process ends, Docker discards
// whatever output it has not been able to send (ProcessEvent and handleContainerExit in moby's
// daemon/monitor.go). So the buffer holds a process back while it runs, and makes room for all that is
// in flight once it has ended.
type outputBuffer struct {
	// backlogged is called once, while there is still room for all that is in flight.
	backlogged func()

	mu      sync.Mutex
	changed sync.Cond
	data    bytes.Buffer
	limit   int
	err     error
}

func newOutputBuffer(backlogged func()) *outputBuffer {
	b := &outputBuffer{backlogged: sync.OnceFunc(backlogged), limit: backlogBytes + inFlightBytes}
	b.changed.L = &b.mu
	return b
}

func (b *outputBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.err == nil && b.data.Len() >= b.limit {
		b.changed.Wait()
	}
	if b.err != nil {
		return 0, io.ErrClosedPipe
	}
	b.data.Write(p)
	b.changed.Broadcast()
	if b.data.Len() >= backlogBytes {
		b.backlogged()
	}
	return len(p), nil
}

func (b *outputBuffer) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.data.Len() == 0 {
		if b.err != nil {
			return 0, b.err
		}
		b.changed.Wait()
	}
	b.changed.Broadcast()
	return b.data.Read(p)
}

func (b *outputBuffer) processEnded() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.limit += inFlightBytes
	b.changed.Broadcast()
}

// finish lets the reader have the rest, and then err.
func (b *outputBuffer) finish(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.err == nil {
		b.err = err
	}
	b.changed.Broadcast()
}

// abort drops the rest.
func (b *outputBuffer) abort() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.data.Reset()
	b.err = io.ErrClosedPipe
	b.changed.Broadcast()
}
