package contract

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	"github.com/containerd/containerd/v2/core/events"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/typeurl/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

// pullMismatch matches an error that says that bytes are not what they should be.
const pullMismatch = `(?i)digest|diff.?id|checksum|verification|don't match`

// pullCommits follows the snapshots that are committed in a namespace. A list would miss one that the
// collector has taken again.
type pullCommits struct {
	pullNamespace
	events <-chan *events.Envelope
	failed <-chan error
}

func (ns pullNamespace) watchCommits() pullCommits {
	watch := pullCommits{pullNamespace: ns}
	watch.events, watch.failed = ns.Subscribe(ns.t.Context(), fmt.Sprintf(`namespace==%s,topic~="^/(snapshot/commit|mark)"`, ns.name))
	// The daemon does not say when a subscription has begun.
	testbed.Eventually(ns.t, "the subscription", func() error {
		ctx, cancel := context.WithTimeout(ns.t.Context(), time.Second)
		defer cancel()
		_, err := watch.untilMark(ctx)
		return err
	})
	return watch
}

// since names the snapshots that were committed since the last call.
func (c pullCommits) since() []string {
	c.t.Helper()
	names, err := c.untilMark(streamContext(c.t))
	require.NoError(c.t, err)
	return names
}

func (c pullCommits) untilMark(ctx context.Context) (names []string, err error) {
	mark := "/mark/" + pullName()
	if err := c.EventService().Publish(ctx, mark, &eventtypes.SnapshotCommit{}); err != nil {
		return nil, err
	}
	for {
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case err := <-c.failed:
			return nil, err
		case envelope := <-c.events:
			var commit eventtypes.SnapshotCommit
			if err := typeurl.UnmarshalTo(envelope.Event, &commit); err != nil || envelope.Topic == mark {
				return names, err
			}
			if commit.GetName() != "" {
				names = append(names, commit.GetName())
			}
		}
	}
}

// pullFlipped serves a layer with one byte changed.
func pullFlipped(layer pullData, offset int) testbed.BlobFault {
	blob := slices.Clone(layer.Blob)
	blob[offset] ^= 1
	return func(w http.ResponseWriter, request *http.Request, _ http.Handler) {
		http.ServeContent(w, request, "", time.Time{}, bytes.NewReader(blob))
	}
}

func TestPullRefuses(t *testing.T) {
	const gzipHeaderTime, middle = 4, pullLargeSize / 2
	for name, c := range map[string]struct {
		compression testbed.Compression
		// flip is the offset of the byte that the registry gets wrong. With none, the image gives a wrong diff ID.
		flip int
	}{
		"a wrong byte in gzip":      {testbed.StoredGzip, middle},
		"a wrong byte in plain tar": {testbed.PlainTar, middle},
		// The archive is intact, so only the blob's digest can tell.
		"a wrong byte in gzip's header": {testbed.StoredGzip, gzipHeaderTime},
		"a wrong diff ID":               {testbed.StoredGzip, 0},
	} {
		t.Run(name, func(t *testing.T) {
			n := useInParallel(t)
			layer, top := pullDataLayer(n, c.compression, pullLargeSize), pullSmallLayer(n)
			bad := pullPush(n, layer, top)
			good, mend := bad, func() {}
			if c.flip > 0 {
				mend = n.Registry.Misbehave(layer.Digest, pullFlipped(layer, c.flip))
			} else {
				// Were it believed, an honest image would get this layer's files in place of its own.
				honest := pullSmallLayer(n)
				layer.DiffID = honest.DiffID
				bad, good = pullPush(n, layer, top), pullPush(n, honest, top)
			}
			if testbed.IsDocker() {
				pullAssertRefused(t, n.Client, bad)
				// Docker's containerd store would go on from the bad bytes until they are collected.
				n.Collect()
				mend()
				imageMustPull(t, n.Client, good.Ref)
				good.assertWhole(t, n.Client)
				return
			}

			server, namespace := pullOwnServer(t, n)
			commits := namespace.watchCommits()
			pullAssertRefused(t, server.Client, bad)
			assert.Subset(t, []string{bad.Layers[0].DiffID}, commits.since(), "only the layer below the bad one may be committed")
			namespace.requireFreed(n, server, bad)
			mend()
			imageMustPull(t, server.Client, good.Ref)
			assert.Contains(t, commits.since(), good.ChainID())
			good.assertWhole(t, server.Client)
		})
	}
}

// containerd keeps the bytes of a failed download until its next collection, for a later one to go on from.
func TestPullSucceedsRightAfterWrongBytes(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker's own pull goes on from the bad bytes")
	for name, flags := range map[string][]string{"unpacked by the server": nil, "unpacked by the daemon": {"--max-concurrent-unpacks=0"}} {
		t.Run(name, func(t *testing.T) {
			n := testbed.Use(t)
			server, namespace := pullOwnServer(t, n, flags...)
			layer := pullDataLayer(n, testbed.PlainTar, 5<<20)
			image := pullPush(n, layer)
			// This lease stands for a collector that has not run yet.
			lease, err := namespace.LeasesService().Create(t.Context(), leases.WithRandomID())
			require.NoError(t, err)
			require.NoError(t, namespace.LeasesService().AddResource(t.Context(), lease, leases.Resource{Type: "ingests", ID: "layer-" + layer.Digest}))
			mend := n.Registry.Misbehave(layer.Digest, pullFlipped(layer, 1<<20))
			pullAssertRefused(t, server.Client, image)
			mend()
			imageMustPull(t, server.Client, image.Ref)
			require.NoError(t, namespace.LeasesService().Delete(t.Context(), lease))
			image.assertWhole(t, server.Client)
		})
	}
}

func pullAssertRefused(t *testing.T, server *testbed.Client, image pullImage) {
	t.Helper()
	_, err := imagePull(t, server, image.Ref, nil)
	require.ErrorContains(t, err, image.Ref)
	assert.Regexp(t, pullMismatch, err.Error())
	for _, name := range []string{image.Ref, image.Config, image.Digest} {
		assert.Nil(t, imageStatus(t, server, name), name)
	}
}
