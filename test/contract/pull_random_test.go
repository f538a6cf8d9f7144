package contract

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/containerd/containerd/v2/client"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

// PULL_SEEDS=FIRST+COUNT chooses other images.
func TestPullUnpacksRandomImagesAsContainerdDoes(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker unpacks its images itself")
	var first, count uint64
	_, err := fmt.Sscanf(cmp.Or(os.Getenv("PULL_SEEDS"), "1+40"), "%d+%d", &first, &count)
	require.NoError(t, err, "PULL_SEEDS")
	server, ours := pullOwnServer(t, testbed.Use(t))
	// Namespaces share no snapshots.
	theirs := pullName()

	var mu sync.Mutex
	var ran, accepted uint64
	covered := map[string]bool{}
	t.Run("seed", func(t *testing.T) {
		for seed := first; seed < first+count; seed++ {
			t.Run(fmt.Sprint(seed), func(t *testing.T) {
				n := useInParallel(t)
				layers, features, listing := pullRandomLayers(n.Registry, seed)
				t.Cleanup(func() {
					if t.Failed() {
						t.Log(strings.ReplaceAll(listing, pullLongName, "LONG"))
					}
				})
				image := n.Registry.PushLayers(pullName(), layers...)
				unpacked := pullCompare(t, server.Client, pullOpenNamespace(t, ours.name), pullOpenNamespace(t, theirs), image)
				mu.Lock()
				defer mu.Unlock()
				if ran++; unpacked {
					accepted++
					maps.Copy(covered, features)
				}
			})
		}
	})
	t.Logf("%d of %d images were unpacked, and both refused the others", accepted, ran)
	// A few seeds alone, as in a search for a fault, need not have everything.
	if ran >= 40 {
		assert.Greater(t, accepted, ran/2)
		assert.ElementsMatch(t, pullFeatures, slices.Collect(maps.Keys(covered)))
	}
}

// pullCompare has the server and then containerd unpack an image. It reports whether they could.
func pullCompare(t *testing.T, server *testbed.Client, ours, theirs pullNamespace, image testbed.LayeredImage) bool {
	// The server goes first, because namespaces do share content, and it should have to download.
	_, ourErr := imagePull(t, server, image.Ref, nil)
	_, theirErr := theirs.Pull(streamContext(t), image.Ref, client.WithPullUnpack, client.WithPullSnapshotter("overlayfs"))
	if theirErr != nil {
		require.Regexp(t, "failed to extract layer|wrong diff id", theirErr.Error())
		require.Error(t, ourErr, "containerd refuses the image: %v", theirErr)
		assert.Nil(t, imageStatus(t, server, image.Ref))
		return false
	}
	require.NoError(t, ourErr, "containerd unpacks the image")
	if differences := theirs.tree(image).differences(ours.tree(image), pullNewestTime); len(differences) > 0 {
		t.Errorf("the tree is not containerd's:\n%s", strings.Join(differences, ""))
	}
	imageRemove(t, server, image.Ref)
	require.NoError(t, theirs.ImageService().Delete(t.Context(), image.Ref))
	return true
}
