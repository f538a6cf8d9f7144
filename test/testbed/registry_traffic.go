package testbed

import (
	"net"
	"net/http"
	"sync/atomic"
	"time"
)

// blobTraffic counts and paces the downloads of one blob.
type blobTraffic struct {
	started, active atomic.Int64
	bytesPerSecond  atomic.Int64
	stalled         atomic.Bool
	bytesSent       atomic.Int64
	fault           atomic.Pointer[BlobFault]
}

func (b *blobTraffic) pace(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		b.started.Add(1)
		b.active.Add(1)
		defer b.active.Add(-1)
		next.ServeHTTP(&pacedWriter{ResponseWriter: w, traffic: b, gone: request.Context().Done()}, request)
	})
}

func (r *registryServer) traffic(digest string) *blobTraffic {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.blobs[digest] == nil {
		r.blobs[digest] = &blobTraffic{}
	}
	return r.blobs[digest]
}

// Downloads is how many downloads of the blob have begun.
func (r *Registry) Downloads(digest string) int { return int(r.server.traffic(digest).started.Load()) }

// ActiveDownloads is how many downloads of the blob are under way.
func (r *Registry) ActiveDownloads(digest string) int {
	return int(r.server.traffic(digest).active.Load())
}

// BytesSent is how many bytes of the blob have been sent, in all its downloads.
func (r *Registry) BytesSent(digest string) int {
	return int(r.server.traffic(digest).bytesSent.Load())
}

// BlobFault answers a GET of a blob in the registry's place. download gives the usual answer.
type BlobFault func(w http.ResponseWriter, request *http.Request, download http.Handler)

// Misbehave hands each GET of the blob to fault, until mend is called or the test ends.
func (r *Registry) Misbehave(digest string, fault BlobFault) (mend func()) {
	traffic := r.server.traffic(digest)
	traffic.fault.Store(&fault)
	mend = func() { traffic.fault.Store(nil) }
	r.t.Cleanup(mend)
	return mend
}

// Slow limits each download of the blob until the test ends. Layers are not compressed, so a layer is
// about as large as its files.
func (r *Registry) Slow(digest string, bytesPerSecond int) {
	traffic := r.server.traffic(digest)
	traffic.bytesPerSecond.Store(int64(bytesPerSecond))
	r.t.Cleanup(func() { traffic.bytesPerSecond.Store(0) })
}

// Stall makes downloads of the blob hang after its first bytes, until release is called or the test ends.
func (r *Registry) Stall(digest string) (release func()) {
	traffic := r.server.traffic(digest)
	traffic.stalled.Store(true)
	release = func() { traffic.stalled.Store(false) }
	r.t.Cleanup(release)
	return release
}

// pacedWriter sends a blob as its blobTraffic allows.
type pacedWriter struct {
	http.ResponseWriter
	traffic *blobTraffic
	gone    <-chan struct{}
	sent    int
}

func (w *pacedWriter) Write(data []byte) (int, error) {
	const (
		ticksPerSecond = 20
		beforeStall    = 64
	)
	written := 0
	for written < len(data) {
		allowed := len(data) - written
		if rate := int(w.traffic.bytesPerSecond.Load()); rate > 0 {
			allowed = min(allowed, max(1, rate/ticksPerSecond))
		}
		if w.traffic.stalled.Load() {
			allowed = min(allowed, max(0, beforeStall-w.sent))
		}
		n, err := w.ResponseWriter.Write(data[written : written+allowed])
		written, w.sent = written+n, w.sent+n
		w.traffic.bytesSent.Add(int64(n))
		if err != nil {
			return written, err
		}
		if written == len(data) && w.traffic.bytesPerSecond.Load() == 0 {
			break
		}
		if err := http.NewResponseController(w.ResponseWriter).Flush(); err != nil {
			return written, err
		}
		select {
		case <-w.gone:
			return written, net.ErrClosed
		case <-time.After(time.Second / ticksPerSecond):
		}
	}
	return written, nil
}
