package image

import (
	"context"
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/trace"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/registry"
)

func encode(text string) string { return base64.StdEncoding.EncodeToString([]byte(text)) }

// recordLogin returns a service whose pulls succeed, and the credentials of the last one.
func recordLogin(t *testing.T) (*Service, *backend.Credentials) {
	sent := new(backend.Credentials)
	return newService(t, &fakeStore{pull: func(ctx context.Context, pull backend.Pull) (err error) {
		host, _, _ := strings.Cut(pull.Reference, "/")
		*sent, err = pull.Login(ctx, host)
		return err
	}}), sent
}

func TestAuthConfigForms(t *testing.T) {
	service, sent := recordLogin(t)
	login, combined := backend.Credentials{Username: "me", Password: "a:b"}, encode("me:a:b")
	for i, c := range []struct {
		image string
		auth  *runtimeapi.AuthConfig
		want  backend.Credentials
	}{
		{"web", nil, backend.Credentials{}},
		{"web", &runtimeapi.AuthConfig{Username: "me", Password: "a:b", Auth: encode("other:login")}, login},
		{"web", &runtimeapi.AuthConfig{Auth: combined}, login},
		{"web", &runtimeapi.AuthConfig{Auth: encode("me:a:b\n") + "\n"}, login},
		{"web", &runtimeapi.AuthConfig{IdentityToken: "i"}, backend.Credentials{IdentityToken: "i"}},
		{"web", &runtimeapi.AuthConfig{RegistryToken: "r"}, backend.Credentials{RegistryToken: "r"}},
		{"web", &runtimeapi.AuthConfig{Auth: combined, ServerAddress: "https://index.docker.io/v1/"}, login},
		{"r.example:5000/web", &runtimeapi.AuthConfig{Auth: combined, ServerAddress: "https://R.example:5000/v2/"}, login},
		{"r.example/web", &runtimeapi.AuthConfig{Auth: combined, ServerAddress: "r.example:443"}, login},
		{"r.example:5000/web", &runtimeapi.AuthConfig{Auth: combined, ServerAddress: "r.example"}, backend.Credentials{}},
		{"r.example.org/web", &runtimeapi.AuthConfig{Auth: combined, ServerAddress: "r.example"}, backend.Credentials{}},
	} {
		require.NoError(t, pullWith(t.Context(), service, c.image, c.auth))
		assert.Equal(t, c.want, *sent, "case %d", i)
	}
	for _, bad := range []string{"hunter2!", encode("hunter2")} {
		err := pullWith(t.Context(), service, "web", &runtimeapi.AuthConfig{Auth: bad})
		require.ErrorIs(t, err, errclass.Invalid)
		assert.NotContains(t, err.Error(), "hunter2")
	}
	require.ErrorIs(t, pullWith(t.Context(), service, someID, nil), errclass.Invalid)
}

func TestADownloadIsNotTraced(t *testing.T) {
	traced := true
	service := newService(t, &fakeStore{pull: func(ctx context.Context, _ backend.Pull) error {
		traced = trace.SpanContextFromContext(ctx).IsValid()
		return nil
	}})
	caller := trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{1}, SpanID: trace.SpanID{1}, TraceFlags: trace.FlagsSampled})
	require.NoError(t, pullWith(trace.ContextWithSpanContext(t.Context(), caller), service, "web", nil))
	assert.False(t, traced, "its spans would hold signed URLs")
}

func TestEchoedSecretsAreRedacted(t *testing.T) {
	service := newService(t, &fakeStore{pull: func(context.Context, backend.Pull) error {
		return errclass.NotFound.Errorf("denied hunter2, Basic %s, token-1", encode("me:hunter2"))
	}})
	err := pullWith(t.Context(), service, "web", &runtimeapi.AuthConfig{Username: "me", Password: "hunter2", RegistryToken: "token-1"})
	require.ErrorIs(t, err, errclass.NotFound)
	require.EqualError(t, err, "pull docker.io/library/web:latest: denied (redacted), Basic (redacted)==, (redacted)")
}

func TestCredentialsFile(t *testing.T) {
	service, sent := recordLogin(t)
	dir := t.TempDir()
	path := filepath.Join(dir, "config.json")
	require.NoError(t, service.SetRegistries(registry.Settings{PauseLogins: path}))
	_, err := service.Pause(t.Context(), "")
	require.ErrorContains(t, err, "--image-credentials-file "+path)
	require.ErrorContains(t, err, pauseImage)

	t.Setenv("PATH", dir)
	require.NoError(t, os.WriteFile(dir+"/docker-credential-test", []byte(`#!/bin/sh
read -r host; echo "{\"Username\": \"helper\", \"Secret\": \"$host\"}"`), 0o700))
	for text, want := range map[string]backend.Credentials{
		fmt.Sprintf("\uFEFF{\"auths\": {\"registry.example\": {\"auth\": %q}}}\r\n", encode("me:one")): {Username: "me", Password: "one"},
		`{"auths": {"https://registry.example/v2/": {"username": "me", "password": "two"}}}`:           {Username: "me", Password: "two"},
		`{"auths": {"registry.example": {"identitytoken": "three"}}}`:                                  {IdentityToken: "three"},
		`{"auths": {"other.example": {"username": "me", "password": "four"}}}`:                         {},
		`{"credHelpers": {"registry.example": "test"}}`:                                                {Username: "helper", Password: "registry.example"},
	} {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		_, err := service.Pause(t.Context(), "")
		require.NoError(t, err)
		assert.Equal(t, want, *sent, text)

		require.NoError(t, pullWith(t.Context(), service, "registry.example/private", nil))
		assert.Zero(t, *sent, "the file is for the pause image alone")
		require.NoError(t, pullWith(t.Context(), service, pauseImage, nil))
		assert.Equal(t, want, *sent, text)
	}
	require.NoError(t, os.WriteFile(path, []byte(`{"auths": hunter2}`), 0o600))
	_, err = service.Pause(t.Context(), "")
	require.ErrorContains(t, err, "not a Docker config.json")
}

func TestPullsAreSharedUntilTheLastCallerLeaves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var running atomic.Int32
		finish := make(chan struct{})
		service := newService(t, &fakeStore{pull: func(ctx context.Context, _ backend.Pull) error {
			running.Add(1)
			defer running.Add(-1)
			select {
			case <-finish:
			case <-ctx.Done():
			}
			return ctx.Err()
		}})
		results := make(chan error, 10)
		start := func(name string, auth *runtimeapi.AuthConfig) (leave func()) {
			ctx, cancel := context.WithCancel(t.Context())
			go func() { results <- pullWith(ctx, service, name, auth) }()
			synctest.Wait()
			return func() {
				cancel()
				require.ErrorIs(t, <-results, context.Canceled)
				synctest.Wait()
			}
		}
		first, second := start("web", nil), start("docker.io/library/web:latest", nil)
		assert.EqualValues(t, 1, running.Load())
		first()
		assert.EqualValues(t, 1, running.Load())
		second()
		assert.EqualValues(t, 0, running.Load())

		start("web", nil)
		start("web", nil)
		start("web", &runtimeapi.AuthConfig{Username: "me", Password: "secret"})
		assert.EqualValues(t, 2, running.Load(), "another login is another pull")
		close(finish)
		for range 3 {
			require.NoError(t, <-results)
		}
		assert.Empty(t, service.pulls.active)
	})
}

func TestOnlySilenceFromTheRegistryIsAStall(t *testing.T) {
	type step struct {
		waiting bool
		quiet   time.Duration
	}
	const brief, long = stallLimit - time.Second, 100 * stallLimit
	for name, c := range map[string]struct {
		steps  []step
		stalls bool
	}{
		"slow download":        {steps: []step{{true, brief}, {true, brief}, {true, brief}}},
		"quiet unpacking":      {steps: []step{{true, brief}, {false, long}}},
		"silence":              {steps: []step{{true, brief}, {true, long}}, stalls: true},
		"silence after unpack": {steps: []step{{false, long}, {true, long}}, stalls: true},
	} {
		synctest.Test(t, func(t *testing.T) {
			err := pullWith(t.Context(), newService(t, &fakeStore{pull: func(ctx context.Context, pull backend.Pull) error {
				for _, step := range c.steps {
					pull.Progress(step.waiting)
					select {
					case <-time.After(step.quiet):
					case <-ctx.Done():
						return ctx.Err()
					}
				}
				return nil
			}}), "web", nil)
			if c.stalls {
				require.ErrorIs(t, err, errclass.Timeout, name)
				require.ErrorContains(t, err, "--image-pull-progress-deadline")
			} else {
				require.NoError(t, err, name)
			}
		})
	}
}

func TestTheDaemonsDelaysAreNoStall(t *testing.T) {
	const delay = 10 * stallLimit
	for name, holdUp := range map[string]func(until time.Time) bool{
		"frozen": func(until time.Time) bool { time.Sleep(time.Until(until)); return false },
		"queued": func(until time.Time) bool { return time.Now().Before(until) },
	} {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			err := pullWith(t.Context(), newService(t, &fakeStore{
				holdUp: func() bool { return holdUp(began.Add(delay)) },
				pull: func(ctx context.Context, pull backend.Pull) error {
					pull.Progress(true)
					<-ctx.Done()
					return ctx.Err()
				},
			}), "web", nil)
			require.ErrorIs(t, err, errclass.Timeout, name)
			assert.InDelta(t, (delay + stallLimit).Seconds(), time.Since(began).Seconds(), 2, name)
		})
	}
}
