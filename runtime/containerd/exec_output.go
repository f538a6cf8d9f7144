package containerd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// After a command's exit its output normally ends within moments. It does not while a background
// child holds it, and then one of these budgets runs out.
const (
	// drainPatience is the time spent waiting for more output. Time spent writing it is free.
	drainPatience = 2 * time.Second
	// drainSlice is the most that one wait counts for. After a wait that brings nothing, the next begins
	// only once the shim has answered a request. So a frozen shim, which cannot copy, uses up no patience.
	drainSlice = 200 * time.Millisecond
	// drainBytes is more than the pipes between the command and us can hold.
	drainBytes = 2 << 20
)

var outputBuffers = sync.Pool{New: func() any { return new([32 << 10]byte) }}

// An outputPump copies one stream of a command from its FIFO.
type outputPump struct {
	fifo             pipeReader
	to               io.Writer
	awaitShim        func(context.Context)
	ended, abandoned atomic.Bool
	done             chan struct{}
}

func newOutputPump(fifo pipeReader, to io.Writer, awaitShim func(context.Context)) *outputPump {
	if to == nil {
		to = io.Discard
	}
	return &outputPump{fifo: fifo, to: to, awaitShim: awaitShim, done: make(chan struct{})}
}

// run starts once the shim has opened the FIFO. It aborts the command if its output cannot be delivered.
func (p *outputPump) run(ctx context.Context, abort context.CancelCauseFunc) {
	defer close(p.done)
	buffer := outputBuffers.Get().(*[32 << 10]byte)
	defer outputBuffers.Put(buffer)
	patience, allowance := drainPatience, drainBytes
	// A deadline does not end this: the command may have exited in time.
	for allowance > 0 && !errors.Is(ctx.Err(), context.Canceled) {
		draining, began := p.ended.Load(), time.Now()
		if draining {
			_ = p.fifo.SetReadDeadline(began.Add(min(patience, drainSlice)))
		}
		n, err := p.fifo.Read(buffer[:])
		if draining {
			patience -= min(time.Since(began), drainSlice)
		}
		switch late := errors.Is(err, os.ErrDeadlineExceeded); {
		case p.abandoned.Load():
			return
		case late && !draining:
			continue
		case late && patience > 0:
			p.awaitShim(context.WithoutCancel(ctx))
			continue
		case late:
			n = readNow(p.fifo, buffer[:])
		}
		if errors.Is(ctx.Err(), context.Canceled) || n == 0 {
			return
		}
		if draining {
			allowance -= n
		}
		if _, err := p.to.Write(buffer[:n]); err != nil {
			abort(fmt.Errorf("deliver the command's output: %w", err))
			return
		}
	}
}

// processEnded starts the budgets. It interrupts the read before it sets the flag. In the other order,
// it could overwrite the deadline that run sets on seeing the flag.
func (p *outputPump) processEnded() {
	_ = p.fifo.SetReadDeadline(time.Now())
	p.ended.Store(true)
}

// abandon ends the copying at once.
func (p *outputPump) abandon() {
	p.abandoned.Store(true)
	_ = p.fifo.SetReadDeadline(time.Now())
}

// discardRest empties and closes the FIFO.
func (p *outputPump) discardRest() {
	_ = p.fifo.SetReadDeadline(time.Now().Add(cleanupTimeout))
	_, _ = io.Copy(io.Discard, p.fifo)
	_ = p.fifo.Close()
}
