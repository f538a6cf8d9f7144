package image

import (
	"errors"
	"os"
	"strings"
	"testing"
	"testing/synctest"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

func TestResolveSpellings(t *testing.T) {
	named := &backend.Image{ID: idPrefix + strings.Repeat("2", 64), RepoTags: []string{"docker.io/library/abc:latest"}}
	service := newService(t, &fakeStore{images: []*backend.Image{someImage, named}})
	for _, text := range []string{
		"web", "web:latest", "library/web", "docker.io/web", "index.docker.io/library/web:latest", "web" + someDigest, "web:other" + someDigest,
		someID, someID[len(idPrefix):], someID[:20], "abc1abc1", "sha256:abc",
	} {
		image, err := service.Resolve(t.Context(), text)
		require.NoError(t, err, text)
		assert.Same(t, someImage, image, text)
	}
	image, err := service.Resolve(t.Context(), "abc")
	require.NoError(t, err)
	assert.Same(t, named, image, "a name wins over an ID prefix")

	for _, text := range []string{"web:other", "quay.io/web", "ab", "abc1:latest"} {
		_, err := service.Resolve(t.Context(), text)
		require.ErrorIs(t, err, errclass.NotFound, text)
	}
	for _, text := range []string{"", "Web", "web ", "../web", "web@sha256:12", "me:hunter2@registry.example/web", strings.Repeat("x", 1<<20)} {
		_, err := service.Resolve(t.Context(), text)
		require.ErrorIs(t, err, errclass.Invalid)
		assert.NotContains(t, err.Error(), "hunter2")
		assert.Less(t, len(err.Error()), 1024)
	}
}

func TestImageUser(t *testing.T) {
	service := newService(t, &fakeStore{})
	for user, want := range map[string]*runtimeapi.Image{
		"": {}, "0": {Uid: &runtimeapi.Int64Value{}}, "1002:www": {Uid: &runtimeapi.Int64Value{Value: 1002}}, "www:1003": {Username: "www"},
	} {
		got := service.describe(&backend.Image{Config: ocispec.ImageConfig{User: user}}, service.pause)
		assert.Equal(t, want.GetUid(), got.GetUid(), user)
		assert.Equal(t, want.GetUsername(), got.GetUsername(), user)
	}
}

func TestPauseIsPinnedInAnySpelling(t *testing.T) {
	for pause, pinned := range map[string]bool{"web": true, "web:3" + someDigest: true, someID: true, "web:3": false} {
		service, err := New(Options{PauseImage: pause})
		require.NoError(t, err)
		assert.Equal(t, pinned, service.describe(someImage, service.pause).GetPinned(), pause)
	}
	_, err := New(Options{PauseImage: "Pause"})
	require.ErrorContains(t, err, "--pod-infra-container-image")
}

func TestWithoutTheDaemonNoAnswerIsFalselyEmpty(t *testing.T) {
	service := newService(t, &fakeStore{})
	service.options.Link.Down(errors.New("stopped"))
	failure := func(_ any, err error) error { return err }
	for _, err := range []error{
		failure(service.ListImages(t.Context(), nil)),
		failure(service.ListImages(t.Context(), &runtimeapi.ListImagesRequest{Filter: &runtimeapi.ImageFilter{Image: spec("web")}})),
		failure(service.ImageStatus(t.Context(), &runtimeapi.ImageStatusRequest{Image: spec("web")})),
		failure(service.ImageStatus(t.Context(), &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: "web", RuntimeHandler: "kata"}})),
		failure(service.RemoveImage(t.Context(), &runtimeapi.RemoveImageRequest{Image: spec("web")})),
		failure(service.Pause(t.Context(), "")),
		pullWith(t.Context(), service, "web", nil),
	} {
		require.ErrorIs(t, err, errclass.Unavailable)
	}
}

func TestImageFsInfoAnswersFromMemory(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.Mkdir(dir+"/disk", 0o700))
	require.NoError(t, os.Symlink("disk", dir+"/docker"))
	synctest.Test(t, func(t *testing.T) {
		store := &fakeStore{images: []*backend.Image{someImage}, frozen: true}
		service := newService(t, store)
		service.options.LayerTotals = func() (uint64, uint64) { return 7, 3 }
		service.options.Link.SetFacts(&backend.Facts{ImageDir: dir + "/docker/not/made", LayerDir: dir})
		imageBytes := func() uint64 {
			info, err := service.ImageFsInfo(t.Context(), nil)
			require.NoError(t, err)
			images, layers := info.GetImageFilesystems()[0], info.GetContainerFilesystems()[0]
			assert.Equal(t, dir+"/disk", images.GetFsId().GetMountpoint())
			assert.Equal(t, dir, layers.GetFsId().GetMountpoint())
			assert.EqualValues(t, 7, layers.GetUsedBytes().GetValue())
			assert.EqualValues(t, 3, layers.GetInodesUsed().GetValue())
			require.NotNil(t, images.GetUsedBytes())
			synctest.Wait()
			return images.GetUsedBytes().GetValue()
		}
		assert.Zero(t, imageBytes(), "the daemon is frozen")
		service.options.Link.Down(errors.New("frozen"))
		assert.Zero(t, imageBytes())

		store.frozen = false
		service.options.Link.Up()
		imageBytes()
		assert.EqualValues(t, 100, imageBytes(), "after the refresh that the last call started")
		_, err := service.RemoveImage(t.Context(), &runtimeapi.RemoveImageRequest{Image: spec("web")})
		require.NoError(t, err)
		assert.Zero(t, imageBytes())
	})
}
