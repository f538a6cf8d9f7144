package containerd

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// Accounts implements backend.ImageFiles.
func (b *Backend) Accounts(ctx context.Context, image *backend.Image) (accounts backend.Accounts, err error) {
	err = b.readImageByID(ctx, image.ID, func(root string) error {
		return accounts.Load(func(name string) ([]byte, error) { return readAccountsFile(root, name) })
	})
	return accounts, err
}

// ReadLinks implements backend.ImageFiles.
func (b *Backend) ReadLinks(ctx context.Context, image *backend.Image, read func(backend.Readlink) error) error {
	return b.readImageByID(ctx, image.ID, func(root string) error {
		return read(func(path string) (backend.Entry, error) { return readEntry(filepath.Join(root, path)) })
	})
}

func (b *Backend) readImageByID(ctx context.Context, id string, read func(root string) error) error {
	image, err := b.manifestByID(ctx, id)
	if err != nil {
		return err
	}
	return b.readImage(ctx, b.unpackedIn(ctx, image), image, read)
}

// unpackedIn names a snapshotter that already holds an image, or else the default one.
func (b *Backend) unpackedIn(ctx context.Context, image *manifest) string {
	usual := b.snapshotterOf("")
	for _, entry := range b.handlers.Load().Entries {
		snapshotter := b.withDefaults(entry.Runtime).Snapshotter
		if snapshotter == usual {
			continue
		}
		if _, err := b.api.SnapshotService(snapshotter).Stat(ctx, image.chainID); err == nil {
			return snapshotter
		}
	}
	return usual
}

// readAccountsFile follows links inside the image, and returns nil for a missing file.
func readAccountsFile(root, name string) ([]byte, error) {
	path, err := securejoin.SecureJoin(root, name)
	if err != nil {
		return nil, errclass.Invalid.Errorf("the image's %s cannot be resolved: %w", name, err)
	}
	info, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) {
		return nil, nil
	}
	if err == nil {
		err = backend.CheckAccountsFile(name, info.Mode(), info.Size())
	}
	if err != nil {
		return nil, err
	}
	return os.ReadFile(path)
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
