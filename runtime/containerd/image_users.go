package containerd

import (
	"context"
	"fmt"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// OtherUsers implements backend.ImageStore. Images belong to one namespace, so only its containers count.
// Those of the CRI plugin do not: it lets their images go, and what it left behind would keep them for ever.
func (b *Backend) OtherUsers(ctx context.Context, image *backend.Image) ([]string, error) {
	others, err := b.api.ContainerService().List(b.api.Scope(ctx), fmt.Sprintf("labels.%q!=%q", backend.LabelOwner, b.options.Owner))
	if err != nil || len(others) == 0 {
		return nil, containerdapi.Failure("list containers", err)
	}
	if err := b.imageWatch.Relist(ctx); err != nil {
		return nil, err
	}
	var users []string
	for _, other := range others {
		if other.Labels[labelKind] != "" {
			continue
		}
		// A container has only the name of its image.
		if found, err := b.images.find(other.Image); err == nil && found.id == image.ID {
			users = append(users, other.ID)
		}
	}
	return users, nil
}
