package containerd

import (
	"context"
	"maps"
	"net/http"
	"strings"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	hostsconfig "github.com/containerd/containerd/v2/core/remotes/docker/config"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"google.golang.org/grpc/codes"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// parallelDownloads is the number of layers that one pull fetches at once.
const parallelDownloads = 3

// Pull implements backend.ImageStore. The download runs in this process, as containerd 1.6 cannot pull.
func (b *Backend) Pull(ctx context.Context, pull backend.Pull) (*backend.Image, error) {
	handler, err := b.handler(pull.Handler)
	if err != nil {
		return nil, err
	}
	name := parseName(pull.Reference)
	if name == nil {
		return nil, errclass.Invalid.Errorf("%q is not an image reference", pull.Reference)
	}
	var pulled *manifest
	err = b.withLease(ctx, func(ctx context.Context) error {
		// A pull replaces the record whole, labels and all (createNewImage in containerd's client/pull.go).
		earlier, err := b.api.ImageService().Get(ctx, name.String())
		if err != nil && containerdapi.Code(err) != codes.NotFound {
			return err
		}
		// containerd's own labels describe the content that the name led to.
		maps.DeleteFunc(earlier.Labels, func(label, _ string) bool { return strings.HasPrefix(label, "containerd.io/") })
		resolver := docker.NewResolver(docker.ResolverOptions{Hosts: b.registryHosts(ctx, reference.Domain(name), pull.Credentials)})
		image, err := b.api.Pull(ctx, name.String(),
			client.WithResolver(watchResolver(resolver, pull.Progress)),
			client.WithPullLabels(earlier.Labels),
			client.WithMaxConcurrentDownloads(parallelDownloads),
			client.WithPullUnpack, client.WithPullSnapshotter(handler.Snapshotter))
		if err != nil {
			return err
		}
		if pulled, err = readManifest(ctx, b.api.ContentStore(), image.Target()); err != nil {
			return err
		}
		// The ID keeps the image when its tag moves on.
		for _, alias := range []string{pulled.id, name.Name() + "@" + pulled.target.Digest.String()} {
			_, err := b.api.ImageService().Create(ctx, images.Image{Name: alias, Target: pulled.target})
			if err != nil && containerdapi.Code(err) != codes.AlreadyExists {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return nil, errclass.Class(containerdapi.Code(err)).Wrap(err)
	}
	return b.Image(ctx, pulled.id)
}

// registryHosts follows the hosts.toml directories. Credentials go to the registry that they are
// for, and not to its mirrors or to where it redirects.
func (b *Backend) registryHosts(ctx context.Context, domain string, credentials backend.Credentials) docker.RegistryHosts {
	registry, _ := docker.DefaultHost(domain)
	configured := hostsconfig.ConfigureHosts(ctx, hostsconfig.HostOptions{
		HostDir: b.hostDir,
		Credentials: func(host string) (username, secret string, err error) {
			switch {
			case !sameHost(host, registry):
				return "", "", nil
			case credentials.IdentityToken != "":
				return "", credentials.IdentityToken, nil
			default:
				return credentials.Username, credentials.Password, nil
			}
		},
	})
	if credentials.RegistryToken == "" {
		return configured
	}
	return func(domain string) ([]docker.RegistryHost, error) {
		hosts, err := configured(domain)
		for i := range hosts {
			hosts[i].Authorizer = bearerAuthorizer{hosts[i].Authorizer, registry, credentials.RegistryToken}
		}
		return hosts, err
	}
}

func sameHost(a, b string) bool { return a == b || a == b+":443" || a+":443" == b }

func (b *Backend) hostDir(host string) (string, error) {
	for _, root := range b.options.HostsDirs {
		if dir, err := hostsconfig.HostDirFromRoot(root)(host); !errdefs.IsNotFound(err) {
			return dir, err
		}
	}
	return "", nil
}

// A bearerAuthorizer presents a ready-made token to one registry.
type bearerAuthorizer struct {
	others          docker.Authorizer
	registry, token string
}

func (a bearerAuthorizer) Authorize(ctx context.Context, request *http.Request) error {
	if !sameHost(request.URL.Host, a.registry) {
		return a.others.Authorize(ctx, request)
	}
	request.Header.Set("Authorization", "Bearer "+a.token)
	return nil
}

func (a bearerAuthorizer) AddResponses(ctx context.Context, responses []*http.Response) error {
	if sameHost(responses[len(responses)-1].Request.URL.Host, a.registry) {
		// There is nothing else to try, so the registry's refusal stands.
		return errdefs.ErrNotImplemented
	}
	return a.others.AddResponses(ctx, responses)
}
