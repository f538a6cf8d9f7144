package registry

import (
	"context"
	"net/http"
	"sync"

	"github.com/containerd/containerd/v2/core/remotes/docker"
)

// A renewingAuthorizer starts afresh after a failure. containerd's keeps a failed request for a token for good, even a
// cancelled one (doBearerAuth in core/remotes/docker/authorizer.go), and a long pull must renew its token several times.
type renewingAuthorizer struct {
	options []docker.AuthorizerOpt

	mu      sync.Mutex
	current docker.Authorizer
}

func renewing(host docker.RegistryHost, credentials func(host string) (username, secret string, err error)) docker.Authorizer {
	return &renewingAuthorizer{
		current: host.Authorizer,
		options: []docker.AuthorizerOpt{docker.WithAuthClient(host.Client), docker.WithAuthCreds(credentials), docker.WithAuthHeader(host.Header)},
	}
}

func (a *renewingAuthorizer) load() docker.Authorizer {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.current
}

func (a *renewingAuthorizer) Authorize(ctx context.Context, request *http.Request) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	used := a.load()
	err := used.Authorize(ctx, request)
	a.mu.Lock()
	defer a.mu.Unlock()
	if err != nil && a.current == used {
		a.current = docker.NewDockerAuthorizer(a.options...)
	}
	return err
}

func (a *renewingAuthorizer) AddResponses(ctx context.Context, responses []*http.Response) error {
	return a.load().AddResponses(ctx, responses)
}
