package docker

import (
	"archive/tar"
	"context"
	"os"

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

func (d *daemon) statPath(ctx context.Context, id, path string) (container.PathStat, error) {
	return ask(d, "container_stat", func() (container.PathStat, error) { return d.api.ContainerStatPath(ctx, id, path) })
}

// resolvePath follows links, which Docker does within the container.
func (d *daemon) resolvePath(ctx context.Context, id, path string) (string, container.PathStat, error) {
	info, err := d.statPath(ctx, id, path)
	if err == nil && info.Mode&os.ModeSymlink != 0 {
		path = info.LinkTarget
		info, err = d.statPath(ctx, id, path)
	}
	return path, info, err
}

// readArchive lends read a tar archive of one path in a container.
func (d *daemon) readArchive(ctx context.Context, id, path string, read func(container.PathStat, *tar.Reader) error) error {
	return tell(d, "container_archive", func() error {
		archive, stat, err := d.api.CopyFromContainer(ctx, id, path)
		if err != nil {
			return err
		}
		defer archive.Close()
		return read(stat, tar.NewReader(archive))
	})
}
