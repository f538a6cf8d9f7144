package bench

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

// registry serves blobs from files, with ranges. It speaks only HTTP/1.1, as object stores do, so each
// download under way has a connection of its own.
type registry struct {
	host, dir string
	built     map[string][]image
	// bytesPerSecond caps each connection, unless it is 0.
	bytesPerSecond atomic.Int64

	mu        sync.Mutex
	manifests map[string][]byte
	traffic   map[digest.Digest]*traffic
}

// traffic is what has been served of one blob.
type traffic struct {
	bytes atomic.Int64
	// laterRanges counts the requests that began after the blob's first byte.
	laterRanges atomic.Int64
}

func startRegistry(b *testing.B) *registry {
	const host = "bench.registry.test"
	dir, err := os.MkdirTemp("/var/tmp", "registry")
	require.NoError(b, err)
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(b, err)
	r := &registry{
		host: fmt.Sprintf("%s:%d", host, listener.Addr().(*net.TCPAddr).Port), dir: dir,
		built: map[string][]image{}, manifests: map[string][]byte{}, traffic: map[digest.Digest]*traffic{},
	}
	routes := http.NewServeMux()
	routes.HandleFunc("GET /v2/{$}", func(http.ResponseWriter, *http.Request) {})
	routes.HandleFunc("GET /v2/{repository}/manifests/{reference}", r.serveManifest)
	routes.HandleFunc("GET /v2/{repository}/blobs/{digest}", r.serveBlob)
	server := &http.Server{Handler: routes, ErrorLog: log.New(io.Discard, "", 0)}
	secure := tls.NewListener(cappedListener{listener, &r.bytesPerSecond}, testbed.TrustedHost(b, host))
	go func() { _ = server.Serve(secure) }()
	b.Cleanup(func() {
		assert.NoError(b, server.Close())
		assert.NoError(b, os.RemoveAll(dir))
	})
	return r
}

func (r *registry) blobPath(blob digest.Digest) string { return filepath.Join(r.dir, blob.Encoded()) }

// reset forgets the traffic so far, and sets the cap.
func (r *registry) reset(bytesPerSecond int64) {
	r.bytesPerSecond.Store(bytesPerSecond)
	r.mu.Lock()
	defer r.mu.Unlock()
	clear(r.traffic)
}

func (r *registry) trafficOf(blob digest.Digest) *traffic {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.traffic[blob] == nil {
		r.traffic[blob] = &traffic{}
	}
	return r.traffic[blob]
}

func (r *registry) serveManifest(w http.ResponseWriter, request *http.Request) {
	r.mu.Lock()
	manifest := r.manifests[request.PathValue("repository")]
	r.mu.Unlock()
	id := digest.FromBytes(manifest).String()
	if reference := request.PathValue("reference"); manifest == nil || reference != "latest" && reference != id {
		http.NotFound(w, request)
		return
	}
	w.Header().Set("Content-Type", ocispec.MediaTypeImageManifest)
	w.Header().Set("Docker-Content-Digest", id)
	http.ServeContent(w, request, "", time.Time{}, bytes.NewReader(manifest))
}

func (r *registry) serveBlob(w http.ResponseWriter, request *http.Request) {
	blob, err := digest.Parse(request.PathValue("digest"))
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	file, err := os.Open(r.blobPath(blob))
	if err != nil {
		http.NotFound(w, request)
		return
	}
	defer file.Close()
	traffic := r.trafficOf(blob)
	if ranges := request.Header.Get("Range"); ranges != "" && !strings.HasPrefix(ranges, "bytes=0-") {
		traffic.laterRanges.Add(1)
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	http.ServeContent(countingWriter{w, &traffic.bytes}, request, "", time.Time{}, file)
}

type countingWriter struct {
	http.ResponseWriter
	bytes *atomic.Int64
}

// Write counts first, so that the count is complete by the time that a client has the bytes.
func (w countingWriter) Write(data []byte) (int, error) {
	w.bytes.Add(int64(len(data)))
	n, err := w.ResponseWriter.Write(data)
	w.bytes.Add(int64(n - len(data)))
	return n, err
}

type cappedListener struct {
	net.Listener
	bytesPerSecond *atomic.Int64
}

func (l cappedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &cappedConn{Conn: conn, bytesPerSecond: l.bytesPerSecond}, nil
}

type cappedConn struct {
	net.Conn
	bytesPerSecond *atomic.Int64
	// due is when the bytes so far will have been sent, at the capped rate.
	due time.Time
}

func (c *cappedConn) Write(data []byte) (int, error) {
	const (
		// A connection may catch up by this much, or a late wake-up on a busy core would lower its rate.
		// An idle one saves up no more than that.
		catchUp = 20 * time.Millisecond
		// Fewer and longer sleeps cost the measured programs less.
		shortestSleep = 5 * time.Millisecond
	)
	if rate := c.bytesPerSecond.Load(); rate > 0 {
		if earliest := time.Now().Add(-catchUp); c.due.Before(earliest) {
			c.due = earliest
		}
		c.due = c.due.Add(time.Duration(len(data)) * time.Second / time.Duration(rate))
		if ahead := time.Until(c.due); ahead > shortestSleep {
			time.Sleep(ahead)
		}
	}
	return c.Conn.Write(data)
}
