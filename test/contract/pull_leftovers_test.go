package contract

import (
	"io/fs"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criserver/criserver/test/testbed"
)

// pullGate passes so many bytes of a blob, in all its downloads, and holds the rest. Once broken, it drops them.
type pullGate struct {
	left   atomic.Int64
	broken chan struct{}
}

func (g *pullGate) fault(w http.ResponseWriter, request *http.Request, download http.Handler) {
	select {
	case <-g.broken:
		http.NotFound(w, request)
	default:
		download.ServeHTTP(pullGateWriter{w, g, request.Context().Done()}, request)
	}
}

type pullGateWriter struct {
	http.ResponseWriter
	gate *pullGate
	gone <-chan struct{}
}

func (w pullGateWriter) Write(data []byte) (int, error) {
	if w.gate.left.Add(-int64(len(data))) >= 0 {
		return w.ResponseWriter.Write(data)
	}
	select {
	case <-w.gate.broken:
	case <-w.gone:
	}
	panic(http.ErrAbortHandler)
}

func TestPullLeavesNothingWhen(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "what Docker keeps of its own pulls is up to Docker")
	for _, end := range []string{"cancelled", "the registry loses a layer", "the server is killed"} {
		t.Run(end, func(t *testing.T) {
			n := useInParallel(t)
			server, namespace := pullOwnServer(t, n)
			below, cut, above := pullSmallLayer(n), pullLargeLayer(n), pullSmallLayer(n)
			image, gate := pullPush(n, below, cut, above), &pullGate{broken: make(chan struct{})}
			const passed = pullLargeSize * 3 / 4
			gate.left.Store(passed)
			mend := n.Registry.Misbehave(cut.Digest, gate.fault)
			result, cancel := pullStart(t, server.Client, image.Ref)
			pullWaitSent(t, n, cut.Digest, passed-1<<20)
			pullWaitSent(t, n, above.Digest, len(above.Blob))
			testbed.Eventually(t, "the layer below to be unpacked", func() error {
				if len(pullFind(below.file, "/var/lib/containerd", server.Root)) == 0 {
					return fs.ErrNotExist
				}
				return nil
			})
			require.NotEmpty(t, n.ImageObjects(namespace.name))

			switch end {
			case "cancelled":
				cancel()
				assert.Equal(t, codes.Canceled, status.Code(<-result))
			case "the registry loses a layer":
				close(gate.broken)
				assert.ErrorContains(t, <-result, image.Ref)
			default:
				server.Kill()
				assert.Error(t, <-result)
				server.Start()
			}
			imageWaitDownloads(t, n, cut.Digest, 0)
			assert.Nil(t, imageStatus(t, server.Client, image.Ref))
			namespace.requireFreed(n, server, image)

			mend()
			imageMustPull(t, server.Client, image.Ref)
			image.assertWhole(t, server.Client)
		})
	}
}
