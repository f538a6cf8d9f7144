package docker

import (
	"context"
	"strings"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// OtherUsers implements backend.ImageStore.
func (b *Backend) OtherUsers(ctx context.Context, image *backend.Image) ([]string, error) {
	d, err := b.daemon()
	if err != nil {
		return nil, err
	}
	all, err := ask(d, "container_list", func() ([]container.Summary, error) {
		return d.api.ContainerList(ctx, container.ListOptions{All: true})
	})
	if err != nil {
		return nil, err
	}
	var users []string
	for _, summary := range all {
		if summary.Labels[backend.LabelOwner] == b.options.Owner && hasPodName(&summary) {
			continue
		}
		uses, err := b.usesImage(ctx, d, &summary, image.ID)
		if err != nil {
			return nil, err
		}
		if uses {
			users = append(users, displayName(&summary))
		}
	}
	return users, nil
}

func (b *Backend) usesImage(ctx context.Context, d *daemon, summary *container.Summary, id string) (bool, error) {
	for _, point := range summary.Mounts {
		if point.Type != mount.TypeImage {
			continue
		}
		// The list names a mounted image as its user spelled it, not by its ID.
		mounted, err := b.inspectImage(ctx, d, point.Name)
		if errclass.NotFound.Ignore(err) != nil {
			return false, err
		}
		if err == nil && mounted.ID == id {
			return true, nil
		}
	}
	return summary.ImageID == id, nil
}

func displayName(summary *container.Summary) string {
	if len(summary.Names) == 0 {
		return summary.ID
	}
	return strings.TrimPrefix(summary.Names[len(summary.Names)-1], "/")
}
