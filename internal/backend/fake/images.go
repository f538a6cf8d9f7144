package fake

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// Pull implements backend.ImageStore. Every tag exists. An image with "pause" in its name runs /pause.
func (b *Backend) Pull(ctx context.Context, pull backend.Pull) (*backend.Image, error) {
	return ask(ctx, b, "Pull", func(d *Daemon) (*backend.Image, error) {
		id := digest.FromString(pull.Reference).String()
		repository := pull.Reference[:strings.LastIndex(pull.Reference, ":")]
		image := &backend.Image{ID: id, Size: 1, Layers: []string{id}, RepoTags: []string{pull.Reference}, RepoDigests: []string{repository + "@" + id}}
		if strings.Contains(pull.Reference, "pause") {
			image.Config.Entrypoint = []string{pauseProgram}
		}
		d.images[id] = image
		return image, nil
	})
}

// HeldUpPulls implements backend.ImageStore.
func (*Backend) HeldUpPulls(context.Context, time.Time) (bool, error) { return false, nil }

// Image implements backend.ImageStore.
func (b *Backend) Image(ctx context.Context, name string) (*backend.Image, error) {
	return ask(ctx, b, "Image", func(d *Daemon) (*backend.Image, error) {
		for id, image := range d.images {
			if id == name || strings.HasPrefix(id, "sha256:"+name) || slices.Contains(slices.Concat(image.RepoTags, image.RepoDigests), name) {
				return image, nil
			}
		}
		return nil, errclass.NotFound.Errorf("image %s is not on this node", name)
	})
}

// Images implements backend.ImageStore.
func (b *Backend) Images(ctx context.Context) ([]*backend.Image, error) {
	return ask(ctx, b, "Images", func(d *Daemon) ([]*backend.Image, error) { return slices.Collect(maps.Values(d.images)), nil })
}

// LayerUsage implements backend.ImageStore. Every image has one layer, which is named as the image is.
func (b *Backend) LayerUsage(ctx context.Context, chainID string) (backend.LayerUsage, error) {
	return ask(ctx, b, "LayerUsage", func(d *Daemon) (backend.LayerUsage, error) {
		if d.images[chainID] == nil {
			return backend.LayerUsage{}, errclass.NotFound.Errorf("layer %s is not unpacked", chainID)
		}
		return backend.LayerUsage{Bytes: 1, Inodes: 1}, nil
	})
}

// RemoveImage implements backend.ImageStore.
func (b *Backend) RemoveImage(ctx context.Context, id string) error {
	return tell(ctx, b, "RemoveImage", func(d *Daemon) error {
		delete(d.images, id)
		return nil
	})
}

// OtherUsers implements backend.ImageStore. The fake has no other client.
func (*Backend) OtherUsers(context.Context, *backend.Image) ([]string, error) { return nil, nil }

// Accounts implements backend.ImageFiles. Every image has root and nobody.
func (b *Backend) Accounts(ctx context.Context, _ *backend.Image) (backend.Accounts, error) {
	return ask(ctx, b, "Accounts", func(*Daemon) (backend.Accounts, error) {
		return backend.Accounts{Passwd: []byte("root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n"), Group: []byte("root:x:0:\n")}, nil
	})
}

// ReadLinks implements backend.ImageFiles. Every image has /etc, and no link.
func (b *Backend) ReadLinks(ctx context.Context, _ *backend.Image, read func(backend.Readlink) error) error {
	if err := tell(ctx, b, "ReadLinks", func(*Daemon) error { return nil }); err != nil {
		return err
	}
	return read(func(path string) (backend.Entry, error) { return backend.Entry{Dir: path == "/etc"}, nil })
}
