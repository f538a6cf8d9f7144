package download

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	imagespec "github.com/opencontainers/image-spec/specs-go/v1"
)

const (
	// maxRetries is how often a range is asked for again while the whole pull receives nothing.
	maxRetries = 5
	firstRetry = 100 * time.Millisecond
)

// A reader gives one blob's bytes in order.
type reader struct {
	*Fetcher
	ctx    context.Context
	cancel context.CancelFunc
	blob   imagespec.Descriptor
	// split is set if the blob is to be asked for in ranges.
	split bool
	route route

	// The current range has its bytes from offset to end still to come: first from buffered, and then from stream.
	offset, end int64
	buffered    *prefetch
	stream      *request
	// ahead are the ranges that follow it, with no gap. window limits them, and shrinks when one fails.
	ahead  []*prefetch
	window int

	failures int
	// receivedAtFailure is what the pull had received at the last failure.
	receivedAtFailure int64
}

// A prefetch is a range that is read ahead.
type prefetch struct {
	request *request
	buffer  []byte
	done    chan struct{}
	// data is what came and is still to be read. It is short if the request failed.
	data []byte
}

func (r *reader) Read(p []byte) (int, error) {
	for r.offset < r.blob.Size && len(p) > 0 {
		if err := r.ctx.Err(); err != nil {
			return 0, err
		}
		if r.offset == r.end {
			r.nextRange()
		}
		n, err := r.readRange(p)
		r.offset += int64(n)
		if n > 0 {
			// An error that came with the bytes has closed the stream, and the next read opens another.
			r.readAhead()
			return n, nil
		}
		if err != nil {
			if err = r.awaitRetry(err); err != nil {
				return 0, err
			}
		}
	}
	if r.offset < r.blob.Size {
		return 0, nil
	}
	return 0, io.EOF
}

func (r *reader) nextRange() {
	if len(r.ahead) == 0 {
		r.end = r.blob.Size
		if r.split && !r.route.ignoresRanges() {
			r.end = min(r.offset+r.pool.rangeSize, r.blob.Size)
		}
		r.window = max(r.window, 1)
		return
	}
	r.buffered, r.ahead = r.ahead[0], r.ahead[1:]
	<-r.buffered.done
	r.end = r.buffered.request.end
	if r.offset+int64(len(r.buffered.data)) < r.end {
		r.window /= 2
	} else {
		r.window = min(r.window+1, r.pool.maxBuffers)
	}
}

func (r *reader) readRange(p []byte) (int, error) {
	if r.buffered != nil {
		n := copy(p, r.buffered.data)
		if r.buffered.data = r.buffered.data[n:]; len(r.buffered.data) == 0 {
			r.pool.release(r.buffered.buffer)
			r.buffered = nil
		}
		return n, nil
	}
	if r.stream == nil {
		if err := r.openStream(); err != nil {
			return 0, err
		}
	}
	n, err := r.stream.Read(p[:min(int64(len(p)), r.end-r.offset)])
	r.received.Add(int64(n))
	if r.stream.whole {
		// Each further range would cost all the bytes before it.
		r.dropAhead()
		r.end = r.blob.Size
	}
	if errors.Is(err, io.EOF) {
		err = fmt.Errorf("%s ended after %d of its %d bytes", r.blob.Digest, r.offset+int64(n), r.blob.Size)
	}
	if err != nil && r.stream.mayPass() {
		err = transientError{err}
	}
	if err != nil || r.offset+int64(n) == r.end {
		r.closeStream()
	}
	return n, err
}

// A transientError is one that another request may not meet.
type transientError struct{ error }

func (r *reader) openStream() error {
	if err := r.streams.Acquire(r.ctx, 1); err != nil {
		return err
	}
	if err := r.pool.connect(r.ctx, r.offset == 0); err != nil {
		r.streams.Release(1)
		return err
	}
	r.stream = r.newRequest(r.offset, r.end)
	r.stream.direct = r.failures == 0
	return nil
}

func (r *reader) closeStream() {
	if r.stream != nil {
		r.stream.close()
		r.stream = nil
		r.pool.connections.Release(1)
		r.streams.Release(1)
	}
}

// awaitRetry returns the error to give up with, or nil when it is time to ask again.
func (r *reader) awaitRetry(err error) error {
	failure, transient := errors.AsType[transientError](err)
	if !transient {
		return err
	}
	// A registry that limits connections refuses one layer for as long as it serves the others.
	if received := r.received.Load(); received != r.receivedAtFailure {
		r.failures, r.receivedAtFailure = min(r.failures, 1), received
	}
	if r.failures++; r.failures > maxRetries {
		return failure.error
	}
	// The first retry only gives up the shortcuts of the route.
	if sleep(r.ctx, firstRetry*(1<<(r.failures-1)-1)) != nil {
		return failure.error
	}
	return nil
}

// readAhead starts as many later ranges as it may. The first answer has shown by now whether the registry serves them.
func (r *reader) readAhead() {
	r.failures = 0
	start := r.end
	if len(r.ahead) > 0 {
		start = r.ahead[len(r.ahead)-1].request.end
	}
	for start < r.blob.Size && len(r.ahead) < r.window && !r.route.ignoresRanges() {
		buffer := r.pool.reserve(len(r.ahead))
		if buffer == nil {
			return
		}
		request := r.newRequest(start, min(start+r.pool.rangeSize, r.blob.Size))
		request.direct, request.optional = true, true
		next := &prefetch{request: request, buffer: buffer, done: make(chan struct{})}
		r.pool.prefetchBegan(request)
		go r.prefetch(next)
		r.ahead, start = append(r.ahead, next), request.end
	}
}

func (r *reader) prefetch(into *prefetch) {
	defer close(into.done)
	defer r.pool.connections.Release(1)
	defer into.request.close()
	defer r.pool.prefetchEnded(into.request)
	// If the cause lasts, the stream that takes over reports it.
	n, _ := io.ReadFull(into.request, into.buffer[:into.request.end-into.request.start])
	r.received.Add(int64(n))
	into.data = into.buffer[:n]
}

func (r *reader) dropAhead() {
	for _, pending := range r.ahead {
		pending.request.cancel()
		<-pending.done
		r.pool.release(pending.buffer)
	}
	r.ahead = nil
}

// Seek lets containerd resume a download that it has a part of. That happens before the first read.
func (r *reader) Seek(offset int64, whence int) (int64, error) {
	if whence != io.SeekStart || r.end != 0 {
		return r.offset, errors.New("a download can be moved only before its first read")
	}
	r.offset, r.end = offset, offset
	return offset, nil
}

func (r *reader) Close() error {
	r.cancel()
	r.closeStream()
	if r.buffered != nil {
		r.ahead = append(r.ahead, r.buffered)
	}
	r.dropAhead()
	if r.split {
		r.pool.addReaders(-1)
	}
	r.buffered, r.split = nil, false
	return nil
}

func sleep(ctx context.Context, duration time.Duration) error {
	if duration <= 0 {
		return ctx.Err()
	}
	select {
	case <-time.After(duration):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
