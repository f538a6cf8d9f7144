package docker

import (
	"context"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/network"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/state"
)

// scratchPrefix begins the name of a container that exists only to read an image.
const scratchPrefix = "criserver_scratch_"

// withScratch lends read a container of the image, which is never started. Docker shows an image's files in no other way.
func (b *Backend) withScratch(ctx context.Context, d *daemon, imageID string, read func(id string) error) error {
	key := state.NewKey()
	b.scratchInUse.Store(key, nil)
	defer b.scratchInUse.Delete(key)
	id, err := d.create(ctx, &container.CreateRequest{
		Config: &container.Config{
			Image:           imageID,
			Entrypoint:      []string{"/never-started"},
			WorkingDir:      "/",
			NetworkDisabled: true,
			Labels: map[string]string{
				backend.LabelOwner: b.options.Owner,
				backend.LabelRole:  backend.RoleScratch,
				backend.LabelKey:   key,
			},
		},
		HostConfig: &container.HostConfig{NetworkMode: network.NetworkNone, LogConfig: container.LogConfig{Type: "none"}},
	}, scratchPrefix+key[:12])
	if err != nil {
		return err
	}
	err = read(id)
	removed := make(chan struct{})
	go func() {
		defer close(removed)
		d.discard(ctx, id)
	}()
	select {
	case <-removed:
	case <-ctx.Done():
	}
	return err
}
