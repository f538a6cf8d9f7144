// Package download fetches a large blob as several ranges at once, and gives its bytes in order.
//
// The requests are made by containerd's fetcher, which knows mirrors, logins and redirects. Its own multipart mode is
// not used: it asks for open-ended ranges and so drops a connection after each, keeps buffers for each layer with no
// limit for the node, and fails the layer if one range fails (open in core/remotes/docker/fetcher.go).
//
// A range is fetched in one of two ways. The one that the reader needs now is streamed to it, waits its turn for a
// connection, and is tried again after a failure. Later ones are read ahead into buffers, but only on connections
// that are free, and what a failure leaves of them is streamed in its turn.
package download

import (
	"context"
	"io"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/containerd/containerd/v2/core/remotes"
	imagespec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/semaphore"
)

// A Pool is the connections and buffers that all pulls share.
//
// Half of the connections may read ahead, and one pull may stream on a quarter of them. So a pull from a registry
// that has stalled leaves some to the others. If none is free all the same, a layer that has yet to begin takes one
// that reads ahead.
type Pool struct {
	connections *semaphore.Weighted
	rangeSize   int64
	maxStreams  int64
	maxBuffers  int

	mu      sync.Mutex
	buffers buffers
	// readers counts the open blobs that are longer than a range.
	readers int
	// prefetching are the requests that are reading ahead, oldest first.
	prefetching []*request
}

// NewPool needs both numbers to be above zero.
func NewPool(connections int, rangeSize int64) *Pool {
	return &Pool{
		connections: semaphore.NewWeighted(int64(connections)),
		rangeSize:   rangeSize,
		maxStreams:  int64(connections+3) / 4,
		maxBuffers:  connections / 2,
		buffers:     buffers{size: int(rangeSize)},
	}
}

func (p *Pool) addReaders(count int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.readers += count; p.readers == 0 {
		p.buffers.freeSpare()
	}
}

// reserve takes a buffer and a connection for a reader that already has some buffers. It returns nil if either
// is not free, or if the reader has its share.
func (p *Pool) reserve(held int) []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	// TryAcquire fails while a stream waits, so streams come first.
	if p.buffers.inUse >= p.maxBuffers || held*p.readers >= p.maxBuffers || !p.connections.TryAcquire(1) {
		return nil
	}
	buffer := p.buffers.take()
	if buffer == nil {
		p.connections.Release(1)
	}
	return buffer
}

func (p *Pool) prefetchBegan(q *request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.prefetching = append(p.prefetching, q)
}

func (p *Pool) prefetchEnded(q *request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.prefetching = slices.DeleteFunc(p.prefetching, func(other *request) bool { return other == q })
}

// connect waits for a connection. If urgent, it takes one from a prefetch, whose bytes so far are kept.
func (p *Pool) connect(ctx context.Context, urgent bool) error {
	if p.connections.TryAcquire(1) {
		return nil
	}
	p.mu.Lock()
	if last := len(p.prefetching) - 1; urgent && last >= 0 {
		p.prefetching[last].cancel()
		p.prefetching = p.prefetching[:last]
	}
	p.mu.Unlock()
	return p.connections.Acquire(ctx, 1)
}

func (p *Pool) release(buffer []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.buffers.put(buffer)
}

// A Fetcher is one pull's use of a Pool.
type Fetcher struct {
	pool     *Pool
	registry remotes.Fetcher
	streams  *semaphore.Weighted
	received atomic.Int64
}

// Fetcher wraps a fetcher of containerd's, whose endpoints must each use a Transport.
func (p *Pool) Fetcher(registry remotes.Fetcher) *Fetcher {
	return &Fetcher{pool: p, registry: registry, streams: semaphore.NewWeighted(p.maxStreams)}
}

// Fetch implements remotes.Fetcher. Nothing is asked for before the first read, and the bytes are not verified.
func (f *Fetcher) Fetch(ctx context.Context, blob imagespec.Descriptor) (io.ReadCloser, error) {
	r := &reader{Fetcher: f, blob: blob, window: f.pool.maxBuffers}
	r.ctx, r.cancel = context.WithCancel(ctx)
	// containerd fetches a layer that has URLs of its own with another client.
	r.split = blob.Size > f.pool.rangeSize && f.pool.maxBuffers > 0 && len(blob.URLs) == 0
	if r.split {
		f.pool.addReaders(1)
	}
	return r, nil
}
