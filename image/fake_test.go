package image

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/connection"
	"github.com/criserver/criserver/internal/errclass"
)

const (
	pauseImage = "registry.example/pause:3.10"
	stallLimit = time.Minute
)

var (
	someID     = idPrefix + strings.Repeat("abc1", 16)
	someDigest = "@sha256:" + strings.Repeat("d", 64)
	someImage  = &backend.Image{ID: someID, Size: 100, Layers: []string{"base", "web"}, RepoTags: []string{"docker.io/library/web:latest"}, RepoDigests: []string{"docker.io/library/web" + someDigest}}
)

type fakeStore struct {
	images []*backend.Image
	pull   func(context.Context, backend.Pull) error
	// frozen makes lists hang.
	frozen bool
	// layer, if set, answers LayerUsage. Otherwise a layer has 50 bytes.
	layer func(ctx context.Context, chainID string) (backend.LayerUsage, error)
	// holdUp, if set, answers HeldUpPulls.
	holdUp func() bool
}

func (f *fakeStore) Pull(ctx context.Context, pull backend.Pull) (*backend.Image, error) {
	if err := f.pull(ctx, pull); err != nil {
		return nil, err
	}
	return someImage, nil
}

func (f *fakeStore) Image(_ context.Context, name string) (*backend.Image, error) {
	for _, image := range f.images {
		if image.ID == name || strings.HasPrefix(image.ID, idPrefix+name) || slices.Contains(slices.Concat(image.RepoTags, image.RepoDigests), name) {
			return image, nil
		}
	}
	return nil, errclass.NotFound.Errorf("no such image")
}

func (f *fakeStore) Images(ctx context.Context) ([]*backend.Image, error) {
	if f.frozen {
		<-ctx.Done()
	}
	return f.images, ctx.Err()
}

func (f *fakeStore) LayerUsage(ctx context.Context, chainID string) (backend.LayerUsage, error) {
	if f.layer != nil {
		return f.layer(ctx, chainID)
	}
	return backend.LayerUsage{Bytes: 50}, nil
}

func (f *fakeStore) RemoveImage(_ context.Context, id string) error {
	f.images = slices.DeleteFunc(f.images, func(image *backend.Image) bool { return image.ID == id })
	return nil
}

func (f *fakeStore) HeldUpPulls(context.Context, time.Time) (bool, error) {
	return f.holdUp != nil && f.holdUp(), nil
}

func (*fakeStore) OtherUsers(context.Context, *backend.Image) ([]string, error) { return nil, nil }

func newService(t *testing.T, store *fakeStore) *Service {
	connection := connection.New(backend.Traits{Name: "docker"})
	connection.SetFacts(&backend.Facts{Handlers: []backend.Handler{{}, {Name: "crun"}}})
	connection.Up()
	service, err := New(Options{Store: store, Link: connection, PauseImage: pauseImage, StallTimeout: stallLimit})
	require.NoError(t, err)
	return service
}

func spec(name string) *runtimeapi.ImageSpec { return &runtimeapi.ImageSpec{Image: name} }

func pullWith(ctx context.Context, service *Service, name string, auth *runtimeapi.AuthConfig) error {
	_, err := service.PullImage(ctx, &runtimeapi.PullImageRequest{Image: spec(name), Auth: auth})
	return err
}
