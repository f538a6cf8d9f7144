package containerd

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/sirupsen/logrus"
	"google.golang.org/grpc/codes"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// Pull implements backend.ImageStore. The download runs in this process, as containerd 1.6 cannot pull.
func (b *Backend) Pull(ctx context.Context, pull backend.Pull) (*backend.Image, error) {
	name := parseName(pull.Reference)
	if name == nil {
		return nil, errclass.Invalid.Errorf("%q is not an image reference", pull.Reference)
	}
	endpoints, err := b.endpoints(ctx, reference.Domain(name), pull)
	if err != nil {
		return nil, err
	}
	endpoints.KeepConnections(b.options.Pulls.Connections)
	defer endpoints.Close()
	tightHeap.enter()
	defer tightHeap.leave()
	if endpoints.Ignored != nil {
		logrus.WithError(endpoints.Ignored).WithField("image", name.String()).Warn("Pulling without the registry's hosts.toml")
	}
	resolver := docker.NewResolver(docker.ResolverOptions{Hosts: func(string) ([]docker.RegistryHost, error) { return endpoints.Hosts, nil }})
	options, err := b.pullOptions(name.String(), pull, b.watchResolver(resolver, pull))
	if err != nil {
		return nil, err
	}
	puller, err := b.syncingClient()
	if err != nil {
		return nil, err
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
		image, err := puller.Pull(ctx, name.String(), append(options, client.WithPullLabels(earlier.Labels))...)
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
		return nil, pullFailure(err, endpoints.Ignored)
	}
	return b.Image(ctx, pulled.id)
}

func pullFailure(err, ignoredHosts error) error {
	class := errclass.Class(containerdapi.Code(err))
	if answers, found := errors.AsType[backend.EndpointsError](err); found {
		// The library's wrappers add only the reference, which the core names too.
		err = answers
	}
	if ignoredHosts != nil {
		err = fmt.Errorf("%w (a file was ignored: %w)", err, ignoredHosts)
	}
	return class.Wrap(err)
}
