package containerd

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/backend"
)

// ReadLinks implements backend.ImageFiles.
func (b *Backend) ReadLinks(ctx context.Context, image *backend.Image, read func(backend.Readlink) error) error {
	daemon, err := b.daemon()
	if err != nil {
		return err
	}
	found, err := b.manifestByID(ctx, daemon, image.ID)
	if err != nil {
		return err
	}
	return b.readImage(ctx, daemon, b.unpackedIn(ctx, daemon, found), found, func(root string) error {
		return read(func(path string) (backend.Entry, error) { return readEntry(filepath.Join(root, path)) })
	})
}

func readEntry(path string) (backend.Entry, error) {
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ENAMETOOLONG):
		return backend.Entry{}, nil
	case err != nil:
		return backend.Entry{}, err
	case info.Mode()&fs.ModeSymlink == 0:
		return backend.Entry{Dir: info.IsDir()}, nil
	}
	link, err := os.Readlink(path)
	return backend.Entry{Link: link}, err
}
