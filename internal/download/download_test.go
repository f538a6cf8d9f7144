package download

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	imagespec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/criserver/criserver/internal/registry"
)

const (
	testRange = 16 << 10
	ranges    = 40
)

var blobBytes = func() []byte {
	data := make([]byte, ranges*testRange-100)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}()

var blob = imagespec.Descriptor{MediaType: imagespec.MediaTypeImageLayerGzip, Digest: digest.FromBytes(blobBytes), Size: int64(len(blobBytes))}

func serveBlob(w http.ResponseWriter, r *http.Request) {
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(blobBytes))
}

type server struct {
	*httptest.Server
	requests, connections atomic.Int64
}

// serve passes handle the number of each request, from 1.
func serve(t *testing.T, handle func(number int64, w http.ResponseWriter, r *http.Request)) *server {
	s := &server{}
	s.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { handle(s.requests.Add(1), w, r) }))
	s.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			s.connections.Add(1)
		}
	}
	s.Start()
	t.Cleanup(s.Close)
	return s
}

func sound(_ int64, w http.ResponseWriter, r *http.Request) { serveBlob(w, r) }

func hostsOf(endpoints ...*server) (hosts []docker.RegistryHost) {
	for i, endpoint := range endpoints {
		transport := &Transport{Next: &http.Transport{MaxIdleConnsPerHost: 16}, Patient: i == len(endpoints)-1}
		hosts = append(hosts, docker.RegistryHost{
			Client: &http.Client{Transport: transport}, Scheme: "http", Host: endpoint.Listener.Addr().String(),
			Path: "/v2", Capabilities: docker.HostCapabilityPull,
		})
	}
	return hosts
}

func open(ctx context.Context, pool *Pool, hosts []docker.RegistryHost) (io.ReadCloser, error) {
	resolver := docker.NewResolver(docker.ResolverOptions{Hosts: func(string) ([]docker.RegistryHost, error) { return hosts, nil }})
	fetcher, err := resolver.Fetcher(ctx, "registry.test/app:1")
	if err != nil {
		return nil, err
	}
	return pool.Fetcher(fetcher).Fetch(ctx, blob)
}

func fetch(ctx context.Context, pool *Pool, endpoints ...*server) error {
	return fetchFrom(ctx, pool, hostsOf(endpoints...))
}

func fetchFrom(ctx context.Context, pool *Pool, hosts []docker.RegistryHost) error {
	body, err := open(ctx, pool, hosts)
	if err != nil {
		return err
	}
	defer body.Close()
	got, err := io.ReadAll(body)
	if err == nil && !bytes.Equal(got, blobBytes) {
		err = fmt.Errorf("got %d bytes that are not the blob", len(got))
	}
	return err
}

func newPool(t *testing.T, connections int) *Pool {
	pool := NewPool(connections, testRange)
	t.Cleanup(func() {
		assert.Zero(t, pool.buffers.inUse, "buffers in use")
		assert.Zero(t, pool.readers, "readers")
		assert.LessOrEqual(t, len(pool.buffers.spare), connections/2, "buffers made")
		for _, buffer := range pool.buffers.spare {
			assert.True(t, bytes.Equal(buffer, make([]byte, len(buffer))), "a buffer's pages were not given back")
		}
		assert.True(t, pool.connections.TryAcquire(int64(connections)), "connections are in use")
	})
	return pool
}

func TestRangesComeAtOnceOnKeptConnections(t *testing.T) {
	var arrived sync.WaitGroup
	arrived.Add(4)
	upstream := serve(t, func(number int64, w http.ResponseWriter, r *http.Request) {
		if 1 < number && number <= 5 {
			arrived.Done()
			arrived.Wait()
		}
		serveBlob(w, r)
	})
	require.NoError(t, fetch(t.Context(), newPool(t, 8), upstream))
	assert.EqualValues(t, ranges, upstream.requests.Load())
	assert.Less(t, upstream.connections.Load(), int64(ranges/2))
}

func TestOneConnectionAsksForNoRange(t *testing.T) {
	upstream := serve(t, func(_ int64, w http.ResponseWriter, r *http.Request) {
		assert.Empty(t, r.Header.Get("Range"))
		serveBlob(w, r)
	})
	require.NoError(t, fetch(t.Context(), newPool(t, 1), upstream))
	assert.EqualValues(t, 1, upstream.requests.Load())
}

func TestAllPullsKeepToTheLimit(t *testing.T) {
	const limit = 4
	var active atomic.Int64
	upstream := serve(t, func(_ int64, w http.ResponseWriter, r *http.Request) {
		assert.LessOrEqual(t, active.Add(1), int64(limit))
		time.Sleep(time.Millisecond)
		active.Add(-1)
		serveBlob(w, r)
	})
	pool := newPool(t, limit)
	var pulls errgroup.Group
	for range 10 {
		pulls.Go(func() error { return fetch(t.Context(), pool, upstream) })
	}
	require.NoError(t, pulls.Wait())
}

func TestStalledPullLeavesConnectionsToOthers(t *testing.T) {
	pool, hanging := newPool(t, 4), make(chan struct{}, 4)
	stalled := serve(t, func(number int64, w http.ResponseWriter, r *http.Request) {
		if number == 1 {
			serveBlob(w, r)
			return
		}
		hanging <- struct{}{}
		<-r.Context().Done()
	})
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() { ended <- fetch(ctx, pool, stalled) }()
	<-hanging
	<-hanging
	assert.NoError(t, fetch(t.Context(), pool, serve(t, sound)))
	cancel()
	assert.ErrorIs(t, <-ended, context.Canceled)
}

// cutShort drops the connection after some bytes of the body.
type cutShort struct {
	http.ResponseWriter
	left int
}

func (c *cutShort) Write(data []byte) (int, error) {
	n, err := c.ResponseWriter.Write(data[:min(len(data), c.left)])
	if c.left -= n; c.left == 0 {
		_ = http.NewResponseController(c.ResponseWriter).Flush()
		panic(http.ErrAbortHandler)
	}
	return n, err
}

func TestOddRegistries(t *testing.T) {
	whole := func(w http.ResponseWriter, r *http.Request) {
		r.Header.Del("Range")
		serveBlob(w, r)
	}
	refusing := func(status int) func(int64, http.ResponseWriter, *http.Request) {
		return func(_ int64, w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Range") != "" {
				w.WriteHeader(status)
			} else {
				serveBlob(w, r)
			}
		}
	}
	for name, c := range map[string]struct {
		handle       func(int64, http.ResponseWriter, *http.Request)
		mostRequests int64
	}{
		"ignores Range":       {func(_ int64, w http.ResponseWriter, r *http.Request) { whole(w, r) }, 1},
		"answers 416":         {refusing(http.StatusRequestedRangeNotSatisfiable), 2},
		"answers 501 to part": {refusing(http.StatusNotImplemented), 2},
		"refuses Range and drops the connection": {func(number int64, w http.ResponseWriter, r *http.Request) {
			if number == 2 {
				w = &cutShort{w, 5000}
			}
			refusing(http.StatusRequestedRangeNotSatisfiable)(number, w, r)
		}, 3},
		"stops serving ranges": {func(number int64, w http.ResponseWriter, r *http.Request) {
			if number > 5 {
				r.Header.Del("Range")
			}
			serveBlob(w, r)
		}, 12},
		"ignores Range and drops the connection": {func(number int64, w http.ResponseWriter, r *http.Request) {
			whole(&cutShort{w, int(number) * 300_000}, r)
		}, 3},
		"serves half of each range": {func(_ int64, w http.ResponseWriter, r *http.Request) {
			var first, last int
			_, _ = fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-%d", &first, &last)
			r.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", first, min(last, first+testRange/2-1)))
			serveBlob(w, r)
		}, 2 * ranges},
		"drops every connection": {func(_ int64, w http.ResponseWriter, r *http.Request) { serveBlob(&cutShort{w, 5000}, r) }, 5 * ranges},
		"drops some before it answers": {func(number int64, w http.ResponseWriter, r *http.Request) {
			if number%5 == 0 {
				panic(http.ErrAbortHandler)
			}
			serveBlob(w, r)
		}, 2 * ranges},
		"answers 429 at first": {func(number int64, w http.ResponseWriter, r *http.Request) {
			if number <= 2 || number == 9 {
				w.WriteHeader(http.StatusTooManyRequests)
			} else {
				serveBlob(w, r)
			}
		}, ranges + 3},
		"answers 503 now and then": {func(number int64, w http.ResponseWriter, r *http.Request) {
			if number%7 < 3 {
				w.WriteHeader(http.StatusServiceUnavailable)
			} else {
				serveBlob(w, r)
			}
		}, 2 * ranges},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			upstream := serve(t, c.handle)
			require.NoError(t, fetch(t.Context(), newPool(t, 8), upstream))
			assert.LessOrEqual(t, upstream.requests.Load(), c.mostRequests)
		})
	}
}

func TestRetryAfterIsKept(t *testing.T) {
	var refused atomic.Pointer[time.Time]
	upstream := serve(t, func(number int64, w http.ResponseWriter, r *http.Request) {
		if number == 1 {
			refused.Store(new(time.Now()))
			w.Header().Set("Retry-After", "1")
			w.WriteHeader(http.StatusTooManyRequests)
			return
		}
		assert.GreaterOrEqual(t, time.Since(*refused.Load()), time.Second)
		serveBlob(w, r)
	})
	require.NoError(t, fetch(t.Context(), newPool(t, 8), upstream))
}

func TestSignedLocations(t *testing.T) {
	for name, c := range map[string]struct{ uses, mostRedirects int64 }{
		"last": {ranges, 1}, "expire": {10, ranges / 2}, "work once": {1, ranges},
	} {
		t.Run(name, func(t *testing.T) {
			var mu sync.Mutex
			uses := map[string]int64{}
			store := serve(t, func(_ int64, w http.ResponseWriter, r *http.Request) {
				mu.Lock()
				uses[r.URL.RawQuery]++
				valid := uses[r.URL.RawQuery] <= c.uses
				mu.Unlock()
				if valid {
					serveBlob(w, r)
				} else {
					w.WriteHeader(http.StatusForbidden)
				}
			})
			upstream := serve(t, func(number int64, w http.ResponseWriter, r *http.Request) {
				http.Redirect(w, r, fmt.Sprint(store.URL, "/blob?signature=", number), http.StatusFound)
			})
			require.NoError(t, fetch(t.Context(), newPool(t, 8), upstream))
			assert.LessOrEqual(t, upstream.requests.Load(), c.mostRedirects)
		})
	}
}

func TestMirrors(t *testing.T) {
	lacking := serve(t, func(_ int64, w http.ResponseWriter, r *http.Request) { http.NotFound(w, r) })
	require.NoError(t, fetch(t.Context(), newPool(t, 8), lacking, serve(t, sound)))
	assert.EqualValues(t, 1, lacking.requests.Load(), "a mirror that lacks the blob is asked once")

	failing := serve(t, func(number int64, w http.ResponseWriter, r *http.Request) {
		if number > 3 {
			w.WriteHeader(http.StatusBadGateway)
		} else {
			serveBlob(w, r)
		}
	})
	require.NoError(t, fetch(t.Context(), newPool(t, 8), failing, serve(t, sound)))
}

func TestMirrorThatIsDownIsTriedOnce(t *testing.T) {
	var dials atomic.Int64
	down := &Transport{Next: &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
		dials.Add(1)
		return nil, &net.OpError{Op: "dial", Err: io.ErrClosedPipe}
	}}}
	hosts := hostsOf(serve(t, sound), serve(t, sound))
	hosts[0].Client.Transport = down
	for range 3 {
		require.NoError(t, fetchFrom(t.Context(), newPool(t, 8), hosts))
	}
	assert.EqualValues(t, 1, dials.Load())
}

func TestTokenServiceFailsOnce(t *testing.T) {
	var tokens atomic.Int64
	service := serve(t, func(number int64, w http.ResponseWriter, _ *http.Request) {
		if number == 1 {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		tokens.Add(1)
		_, _ = io.WriteString(w, `{"token": "granted"}`)
	})
	guarded := serve(t, func(_ int64, w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") == "Bearer granted" {
			serveBlob(w, r)
			return
		}
		w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm=%q,service="test"`, service.URL))
		w.WriteHeader(http.StatusUnauthorized)
	})
	endpoints, err := registry.ReadEndpoints(t.Context(), nil, guarded.Listener.Addr().String(), nil)
	require.NoError(t, err)
	hosts := hostsOf(guarded)
	hosts[0].Authorizer = endpoints.Hosts[0].Authorizer
	require.NoError(t, fetchFrom(t.Context(), newPool(t, 8), hosts))
	assert.EqualValues(t, 1, tokens.Load())
}

func TestFailures(t *testing.T) {
	exhausted := serve(t, func(_ int64, w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Retry-After", "3600")
		w.WriteHeader(http.StatusTooManyRequests)
	})
	require.ErrorContains(t, fetch(t.Context(), newPool(t, 8), exhausted), "429")
	assert.EqualValues(t, 5, exhausted.requests.Load(), "only containerd's own attempts")

	lacking := serve(t, func(_ int64, w http.ResponseWriter, r *http.Request) { http.NotFound(w, r) })
	require.ErrorIs(t, fetch(t.Context(), newPool(t, 8), lacking), errdefs.ErrNotFound)
	assert.EqualValues(t, 1, lacking.requests.Load())

	short := serve(t, func(_ int64, w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, strings.Repeat("x", 100))
	})
	require.Error(t, fetch(t.Context(), newPool(t, 8), short))
	assert.LessOrEqual(t, short.requests.Load(), int64(maxRetries+2))
}

func TestResume(t *testing.T) {
	const offset = 3*testRange + 5
	body, err := open(t.Context(), newPool(t, 8), hostsOf(serve(t, sound)))
	require.NoError(t, err)
	defer body.Close()
	_, err = body.(io.Seeker).Seek(offset, io.SeekStart)
	require.NoError(t, err)
	got, err := io.ReadAll(body)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(blobBytes[offset:], got))
}
