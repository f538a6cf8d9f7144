package image

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// usageRig has an image "db", which shares its base with the one that a pull brings.
type usageRig struct {
	*Service
	t     *testing.T
	store *fakeStore
	// unpacked has the bytes of each layer, and asked counts the requests for it.
	unpacked map[string]uint64
	asked    map[string]int
}

func newUsageRig(t *testing.T) *usageRig {
	r := &usageRig{t: t, unpacked: map[string]uint64{"base": 1000, "db": 200, "web": 30}, asked: map[string]int{}}
	r.store = &fakeStore{
		images: []*backend.Image{{ID: "sha256:1", Size: 7, RepoTags: []string{"docker.io/library/db:latest"}, Layers: []string{"base", "db"}}},
		pull: func(context.Context, backend.Pull) error {
			r.store.images = append(r.store.images, someImage)
			return nil
		},
		layer: func(_ context.Context, chainID string) (backend.LayerUsage, error) {
			r.asked[chainID]++
			if r.unpacked[chainID] == 0 {
				return backend.LayerUsage{}, errclass.NotFound.Errorf("not unpacked")
			}
			return backend.LayerUsage{Bytes: r.unpacked[chainID], Inodes: 1}, nil
		},
	}
	r.Service = newService(t, r.store)
	return r
}

func (r *usageRig) list() {
	_, err := r.ListImages(r.t.Context(), nil)
	require.NoError(r.t, err)
	synctest.Wait()
}

func (r *usageRig) expect(bytes, inodes uint64, why string) {
	r.t.Helper()
	info, err := r.ImageFsInfo(r.t.Context(), nil)
	require.NoError(r.t, err)
	assert.Equal(r.t, bytes, info.GetImageFilesystems()[0].GetUsedBytes().GetValue(), why)
	assert.Equal(r.t, inodes, info.GetImageFilesystems()[0].GetInodesUsed().GetValue(), why)
}

func TestASharedLayerCountsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newUsageRig(t)
		r.list()
		r.expect(1200, 2, "one image")
		require.NoError(t, pullWith(t.Context(), r.Service, "web", nil))
		r.expect(1230, 3, "a pull adds only its own layer")
		r.list()
		assert.Equal(t, map[string]int{"base": 1, "db": 1, "web": 1}, r.asked)

		for _, step := range []struct {
			remove        string
			bytes, inodes uint64
		}{{"db", 1030, 2}, {"web", 0, 0}} {
			_, err := r.RemoveImage(t.Context(), &runtimeapi.RemoveImageRequest{Image: spec(step.remove)})
			require.NoError(t, err)
			r.expect(step.bytes, step.inodes, "the base goes with its last image")
		}
		assert.Empty(t, r.usage.layers)
	})
}

func TestALayerCountsOnceItIsUnpacked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newUsageRig(t)
		r.unpacked["db"] = 0
		r.list()
		r.expect(1000, 1, "only the base is unpacked")
		r.unpacked["db"] = 200
		r.list()
		r.expect(1200, 2, "both are")
	})
}

func TestLayersAreMeasuredAgainInAnotherSnapshotter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newUsageRig(t)
		r.list()
		r.unpacked = map[string]uint64{"base": 5}
		r.options.Link.SetFacts(&backend.Facts{ImageDir: "/another"})
		r.list()
		r.expect(5, 1, "the former snapshotter's layers are elsewhere")
	})
}

func TestImageSizesStandInWhileLayersHaveNone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newUsageRig(t)
		working := r.store.layer
		r.store.layer = func(context.Context, string) (backend.LayerUsage, error) {
			return backend.LayerUsage{}, errclass.Unsupported.Errorf("cannot tell")
		}
		r.list()
		r.expect(7, 0, "the image's size")
		r.store.layer = working
		r.list()
		r.expect(1200, 2, "the layers' sizes")
	})
}

func TestABrokenSnapshotterFailsNoCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newUsageRig(t)
		r.store.layer = func(ctx context.Context, _ string) (backend.LayerUsage, error) {
			<-ctx.Done()
			return backend.LayerUsage{}, ctx.Err()
		}
		began := time.Now()
		r.list()
		r.expect(0, 0, "the snapshotter hangs")
		assert.Zero(t, time.Since(began))
		time.Sleep(refreshTimeout)
		synctest.Wait()
		require.NoError(t, pullWith(t.Context(), r.Service, "web", nil))

		r.store.layer = func(context.Context, string) (backend.LayerUsage, error) {
			return backend.LayerUsage{}, errors.New("broken")
		}
		require.NoError(t, pullWith(t.Context(), r.Service, "web", nil))
	})
}
