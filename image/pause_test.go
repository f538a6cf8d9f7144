package image

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

// pinnedIDs lists the pinned images, and checks that a status and a filtered list agree.
func pinnedIDs(t *testing.T, service *Service) (ids []string) {
	t.Helper()
	images, err := service.list(t.Context(), nil)
	require.NoError(t, err)
	for _, image := range images {
		status, err := service.ImageStatus(t.Context(), &runtimeapi.ImageStatusRequest{Image: spec(image.GetRepoTags()[0])})
		require.NoError(t, err)
		assert.Equal(t, image.GetPinned(), status.GetImage().GetPinned())
		filtered, err := service.list(t.Context(), &runtimeapi.ImageFilter{Image: spec(image.GetRepoTags()[0])})
		require.NoError(t, err)
		assert.Equal(t, image.GetPinned(), filtered[0].GetPinned())
		if image.GetPinned() {
			ids = append(ids, image.GetId())
		}
	}
	return ids
}

func TestTheFormerPauseImageServesOnlyWhileTheDefaultIsAbsent(t *testing.T) {
	const formerName = "registry.example/pause:3.9"
	current := &backend.Image{ID: "current", RepoTags: []string{pauseImage}}
	former := &backend.Image{ID: "former", RepoTags: []string{formerName}}
	for what, c := range map[string]struct {
		allowed string
		present []*backend.Image
		// want is nil where the configured image must be pulled.
		want *backend.Image
	}{
		"both":                  {formerName, []*backend.Image{former, current}, current},
		"only the former":       {formerName, []*backend.Image{former, someImage}, former},
		"neither":               {formerName, []*backend.Image{someImage}, nil},
		"named by the operator": {"", []*backend.Image{former}, nil},
	} {
		t.Run(what, func(t *testing.T) {
			var pulled []string
			store := &fakeStore{images: c.present, pull: func(_ context.Context, pull backend.Pull) error {
				pulled = append(pulled, pull.Reference)
				return errors.New("offline")
			}}
			options := newService(t, store).options
			options.FormerPauseImage = c.allowed
			service, err := New(options)
			require.NoError(t, err)

			image, err := service.Pause(t.Context(), "")
			if c.want == nil {
				require.ErrorContains(t, err, "offline")
				assert.Equal(t, pauseImage, service.PauseName(t.Context()))
				assert.Equal(t, []string{pauseImage}, pulled)
				assert.Empty(t, pinnedIDs(t, service))
				return
			}
			require.NoError(t, err)
			assert.Same(t, c.want, image)
			assert.Equal(t, c.want.RepoTags[0], service.PauseName(t.Context()))
			assert.Empty(t, pulled)
			assert.Equal(t, []string{c.want.ID}, pinnedIDs(t, service))
		})
	}
}
