package contract

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criserver/criserver/test/testbed"
)

// pullTogether starts two pulls, and returns once the first is downloading the layer and the second has
// its configuration. The layer then still takes half a second, for the second to reach it.
func pullTogether(t *testing.T, n *testbed.Node, shared pullData, one, other pullImage) (first, second <-chan error, cancelFirst func()) {
	release := n.Registry.Stall(shared.Digest)
	first, cancelFirst = pullStart(t, n.Client, one.Ref)
	pullWaitSent(t, n, shared.Digest, 1)
	second, _ = pullStart(t, n.Client, other.Ref)
	pullWaitSent(t, n, other.Config, 1)
	time.AfterFunc(500*time.Millisecond, release)
	return first, second, cancelFirst
}

func TestPullsThatShareALayer(t *testing.T) {
	t.Run("fetch it once", func(t *testing.T) {
		n := useInParallel(t)
		shared := pullLargeLayer(n)
		pullAssertFetchedOnce(t, n, shared, pullPush(n, shared, pullSmallLayer(n)), pullPush(n, shared, pullSmallLayer(n)))
	})
	t.Run("fetch it once on different parents", func(t *testing.T) {
		if !testbed.IsLatest() {
			testbed.OnlyOn(t, testbed.Containerd, "Docker's classic store shares a download only on the same parent")
		}
		n := useInParallel(t)
		shared := pullLargeLayer(n)
		pullAssertFetchedOnce(t, n, shared, pullPush(n, pullSmallLayer(n), shared), pullPush(n, pullSmallLayer(n), shared))
	})
	t.Run("go on when the first is cancelled", func(t *testing.T) {
		n := useInParallel(t)
		shared := pullLargeLayer(n)
		leaving, staying := pullPush(n, shared, pullSmallLayer(n)), pullPush(n, shared, pullSmallLayer(n))
		first, second, cancel := pullTogether(t, n, shared, leaving, staying)
		cancel()
		assert.Equal(t, codes.Canceled, status.Code(<-first))
		require.NoError(t, <-second)
		staying.assertWhole(t, n.Client)
	})
	t.Run("go on when the first image is removed", func(t *testing.T) {
		testbed.OnlyOn(t, testbed.Containerd, "Docker holds the layers of its pulls itself")
		n := useInParallel(t)
		shared, late := pullSmallLayer(n), pullSmallLayer(n)
		leaving, staying := pullPush(n, shared), pullPush(n, shared, late)
		release := n.Registry.Stall(late.Digest)
		first, second, _ := pullTogether(t, n, shared, leaving, staying)
		require.NoError(t, <-first)
		pullWaitSent(t, n, late.Digest, 1)
		imageRemove(t, n.Client, leaving.Ref)
		n.Collect()
		release()
		require.NoError(t, <-second)
		staying.assertWhole(t, n.Client)
	})
	for name, liar := range map[string]int{"first": 0, "second": 1} {
		t.Run("fail alone when the "+name+" has a wrong diff ID", func(t *testing.T) {
			testbed.OnlyOn(t, testbed.Containerd, "Docker verifies its images itself")
			n := useInParallel(t)
			shared := pullDataLayer(n, testbed.StoredGzip, 5<<20)
			layers := []pullData{shared, shared}
			layers[liar].DiffID = digest.FromString(pullName()).String()
			images := []pullImage{pullPush(n, layers[0]), pullPush(n, layers[1])}
			first, second, _ := pullTogether(t, n, shared, images[0], images[1])
			errs := []error{<-first, <-second}
			require.Error(t, errs[liar])
			assert.Regexp(t, pullMismatch, errs[liar].Error())
			assert.Nil(t, imageStatus(t, n.Client, images[liar].Ref))
			require.NoError(t, errs[1-liar])
			images[1-liar].assertWhole(t, n.Client)
		})
	}
}

func pullAssertFetchedOnce(t *testing.T, n *testbed.Node, shared pullData, one, other pullImage) {
	first, second, _ := pullTogether(t, n, shared, one, other)
	require.NoError(t, <-first)
	require.NoError(t, <-second)
	assert.Equal(t, len(shared.Blob), n.Registry.BytesSent(shared.Digest))
	// This removes the first, which must take nothing of the other's with it.
	one.assertWhole(t, n.Client)
	n.Collect()
	other.assertWhole(t, n.Client)
}

func TestPullOfASmallImageOvertakes(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "the queue of downloads is Docker's")
	testbed.SameOnEveryStack(t)
	stall := func(registry *testbed.Registry, layer string) { registry.Stall(layer) }
	trickle := func(registry *testbed.Registry, layer string) { registry.Slow(layer, 2<<10) }
	for name, c := range map[string]struct {
		images int
		hinder func(*testbed.Registry, string)
	}{
		"a large one that is stalled":   {1, stall},
		"a large one that trickles":     {1, trickle},
		"three large ones that trickle": {3, trickle},
		"six large ones that trickle":   {6, trickle},
	} {
		t.Run(name, func(t *testing.T) {
			n := testbed.Use(t)
			// Each has more ranges than a node has connections. None arrives, so their digests need not be true.
			const layersEach = 12
			layers := slices.Repeat([]pullData{pullLargeLayer(n)}, c.images*layersEach)
			for i := range layers {
				layers[i].Digest, layers[i].DiffID = digest.FromString(pullName()).String(), digest.FromString(pullName()).String()
				c.hinder(n.Registry, layers[i].Digest)
			}
			large := map[<-chan error]func(){}
			for own := range slices.Chunk(layers, layersEach) {
				result, cancel := pullStart(t, n.Client, pullPush(n, own...).Ref)
				large[result] = cancel
			}
			testbed.Eventually(t, "a download", func() error {
				if !slices.ContainsFunc(layers, func(layer pullData) bool { return n.Registry.BytesSent(layer.Digest) > 0 }) {
					return errors.New("none has begun")
				}
				return nil
			})
			// Let them take all the connections that they will.
			time.Sleep(time.Second)

			small := pullPush(n, pullSmallLayer(n), pullDataLayer(n, testbed.StoredGzip, 5<<20))
			result, _ := pullStart(t, n.Client, small.Ref)
			select {
			case err := <-result:
				require.NoError(t, err)
			case <-time.After(testbed.Patience):
				t.Fatal("the small pull is held up")
			}
			small.assertWhole(t, n.Client)
			for result, cancel := range large {
				cancel()
				assert.Equal(t, codes.Canceled, status.Code(<-result), "a large pull should still have been under way")
			}
			for _, layer := range layers {
				imageWaitDownloads(t, n, layer.Digest, 0)
			}
		})
	}
}
