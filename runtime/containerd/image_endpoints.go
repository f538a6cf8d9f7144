package containerd

import (
	"context"
	"net/http"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/errdefs"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/download"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/registry"
)

// endpoints returns where to pull from, each with the login that the core gives it. Any other host, such as
// one that a download is redirected to, gets none.
func (b *Backend) endpoints(ctx context.Context, domain string, pull backend.Pull) (registry.Endpoints, error) {
	logins := map[string]backend.Credentials{}
	endpoints, err := registry.ReadEndpoints(ctx, slices.Concat(pull.HostsDirs, b.options.HostsDirs), domain,
		func(host string) (username, secret string, err error) {
			login := logins[withoutDefaultPort(host)]
			if login.IdentityToken != "" {
				return "", login.IdentityToken, nil
			}
			return login.Username, login.Password, nil
		})
	if err != nil {
		return endpoints, errclass.WrongState.Errorf("--containerd-hosts-dir: %w", err)
	}
	for i := range endpoints.Hosts {
		host := &endpoints.Hosts[i]
		if logins[withoutDefaultPort(host.Host)], err = pull.LoginFor(ctx, host.Host); err != nil {
			return endpoints, err
		}
		host.Authorizer = loginAuthorizer{host.Authorizer, logins}
		recordAnswers(host)
		host.Client.Transport = &download.Transport{Next: host.Client.Transport, Patient: i == len(endpoints.Hosts)-1}
	}
	return endpoints, nil
}

func withoutDefaultPort(host string) string { return strings.TrimSuffix(host, ":443") }

// A loginAuthorizer adds ready-made tokens to containerd's authorizer, and keeps a login from following a redirect.
type loginAuthorizer struct {
	docker.Authorizer
	logins map[string]backend.Credentials
}

func (a loginAuthorizer) login(request *http.Request) backend.Credentials {
	return a.logins[withoutDefaultPort(request.URL.Host)]
}

func (a loginAuthorizer) Authorize(ctx context.Context, request *http.Request) error {
	first := request
	for first.Response != nil {
		first = first.Response.Request
	}
	// net/http copies the first request's header to a redirect that leads to a subdomain, or to another port.
	if login := a.login(first); login != (backend.Credentials{}) && login != a.login(request) {
		request.Header.Del("Authorization")
	}
	if token := a.login(request).RegistryToken; token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
		return nil
	}
	return a.Authorizer.Authorize(ctx, request)
}

func (a loginAuthorizer) AddResponses(ctx context.Context, responses []*http.Response) error {
	if a.login(responses[len(responses)-1].Request).RegistryToken != "" {
		// There is nothing else to try, so the refusal stands.
		return errdefs.ErrNotImplemented
	}
	return a.Authorizer.AddResponses(ctx, responses)
}
