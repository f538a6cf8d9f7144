package image

import (
	"context"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/registry"
)

func writeLogins(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "config.json")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestWhichLoginEachEndpointGets(t *testing.T) {
	var users []string
	service := newService(t, &fakeStore{pull: func(ctx context.Context, pull backend.Pull) error {
		users = nil
		for _, host := range []string{"mirror.example", "open.example", "registry.example"} {
			login, err := pull.Login(ctx, host)
			require.NoError(t, err)
			users = append(users, login.Username)
		}
		return nil
	}})
	require.NoError(t, service.SetRegistries(registry.Settings{
		PauseLogins:  writeLogins(t, `{"auths": {"registry.example": {"username": "pause"}}}`),
		GlobalLogins: writeLogins(t, `{"auths": {"registry.example": {"username": "node"}, "mirror.example": {"username": "mirror"}}}`),
	}))
	const app = "registry.example/app"
	for i, c := range []struct {
		image string
		auth  *runtimeapi.AuthConfig
		want  []string
	}{
		{app, nil, []string{"mirror", "", "node"}},
		{app, &runtimeapi.AuthConfig{}, []string{"mirror", "", "node"}},
		{app, &runtimeapi.AuthConfig{Username: "pod"}, []string{"pod", "pod", "pod"}},
		{app, &runtimeapi.AuthConfig{Username: "pod", ServerAddress: "https://registry.example"}, []string{"mirror", "", "pod"}},
		{app, &runtimeapi.AuthConfig{Username: "pod", ServerAddress: "open.example"}, []string{"mirror", "pod", "node"}},
		{pauseImage, nil, []string{"mirror", "", "pause"}},
		{pauseImage, &runtimeapi.AuthConfig{Username: "pod"}, []string{"pod", "pod", "pod"}},
	} {
		require.NoError(t, pullWith(t.Context(), service, c.image, c.auth))
		assert.Equal(t, c.want, users, "case %d", i)
	}
}

func TestTheNodesLoginsInAnError(t *testing.T) {
	service := newService(t, &fakeStore{pull: func(ctx context.Context, pull backend.Pull) error {
		login, err := pull.Login(ctx, "registry.example")
		require.NoError(t, err, "a broken file stops no pull")
		return errclass.Unauthenticated.Errorf("refused %q", login.Password)
	}})
	path := writeLogins(t, `{"auths": {"registry.example": {"username": "node", "password": "hunter2"}}}`)
	require.NoError(t, service.SetRegistries(registry.Settings{GlobalLogins: path}))
	err := pullWith(t.Context(), service, "registry.example/app:1", nil)
	require.ErrorIs(t, err, errclass.Unauthenticated)
	require.EqualError(t, err, `pull registry.example/app:1: refused "(redacted)" (the login in --global-credentials-file for registry.example)`)

	require.NoError(t, os.WriteFile(path, []byte("{\nhunter2"), 0o600))
	err = pullWith(t.Context(), service, "registry.example/app:1", nil)
	require.ErrorContains(t, err, "no login for registry.example; --global-credentials-file: "+path+":2 does not parse")
	assert.NotContains(t, err.Error(), "hunter2")
}

func TestAStalledPullStillSaysWhatAMirrorAnswered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		service := newService(t, &fakeStore{pull: func(ctx context.Context, pull backend.Pull) error {
			pull.Progress(true)
			<-ctx.Done()
			return errclass.Unauthenticated.Wrap(backend.EndpointsError("the mirror answered 401"))
		}})
		err := pullWith(t.Context(), service, "web", nil)
		assert.EqualValues(t, errclass.Timeout, errclass.Code(err))
		assert.Regexp(t, "stalled.*the mirror answered 401", err.Error())
	})
}

func TestPinnedImages(t *testing.T) {
	service := newService(t, &fakeStore{images: []*backend.Image{someImage}})
	for pattern, pinned := range map[string]bool{
		"web": true, "docker.io/library/web:latest": true, "web:other" + someDigest: true, someID: true, "web:2": false, "we": false,
		"*": true, "we*": true, "web:*": true, "web@*": true, "library/*": true, "docker.io/*": true, "docker.io/web*": true,
		"eb*": false, "web:2*": false, "registry.example/*": false,
	} {
		require.NoError(t, service.SetRegistries(registry.Settings{Pinned: []string{pattern}}))
		assert.Equal(t, pinned, len(pinnedIDs(t, service)) == 1, pattern)
	}
	require.NoError(t, service.SetRegistries(registry.Settings{Pinned: []string{"web"}}))
	require.ErrorContains(t, service.SetRegistries(registry.Settings{Pinned: []string{"Web"}}), "pinned-images")
	assert.Equal(t, []string{someID}, pinnedIDs(t, service), "a refused change changes nothing")
}

func TestAPullSeesOneSetOfSettings(t *testing.T) {
	service := newService(t, &fakeStore{pull: func(_ context.Context, pull backend.Pull) error {
		assert.Equal(t, pull.DiscardLayers, len(pull.HostsDirs) > 0)
		return nil
	}})
	var both sync.WaitGroup
	for _, settings := range []registry.Settings{{}, {HostsDirs: []string{"/hosts"}, DiscardLayers: true}} {
		both.Go(func() {
			for range 20 {
				assert.NoError(t, service.SetRegistries(settings))
				assert.NoError(t, pullWith(t.Context(), service, "web", nil))
			}
		})
	}
	both.Wait()
}
