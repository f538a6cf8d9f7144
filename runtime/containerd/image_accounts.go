package containerd

import (
	"context"
	"errors"
	"io/fs"
	"os"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// Accounts implements backend.Backend.
func (b *Backend) Accounts(ctx context.Context, image *backend.Image) (backend.Accounts, error) {
	var accounts backend.Accounts
	daemon, err := b.daemon()
	if err != nil {
		return accounts, err
	}
	found, err := b.manifestByID(ctx, daemon, image.ID)
	if err != nil {
		return accounts, err
	}
	err = b.readImage(ctx, daemon, b.unpackedIn(ctx, daemon, found), found, func(root string) (err error) {
		if accounts.Passwd, err = readAccountsFile(root, "/etc/passwd"); err == nil {
			accounts.Group, err = readAccountsFile(root, "/etc/group")
		}
		return err
	})
	return accounts, err
}

// unpackedIn names a snapshotter that already holds an image, or else the default one.
func (b *Backend) unpackedIn(ctx context.Context, daemon *connection, image *manifest) string {
	usual := b.handlers[""].Snapshotter
	for _, handler := range b.handlers {
		if handler.Snapshotter == usual {
			continue
		}
		if _, err := daemon.SnapshotService(handler.Snapshotter).Stat(ctx, image.chainID); err == nil {
			return handler.Snapshotter
		}
	}
	return usual
}

// readAccountsFile looks before it opens: opening a FIFO would hang, and a device would be the host's.
func readAccountsFile(root, name string) ([]byte, error) {
	path, err := securejoin.SecureJoin(root, name)
	if err != nil {
		return nil, errclass.Invalid.Errorf("the image's %s cannot be resolved: %w", name, err)
	}
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ENOTDIR):
		return nil, nil
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, errclass.Invalid.Errorf("the image's %s is not a regular file", name)
	case info.Size() > backend.MaxAccountsFile:
		return nil, errclass.Invalid.Errorf("the image's %s has %d bytes, and the limit is %d", name, info.Size(), backend.MaxAccountsFile)
	}
	return os.ReadFile(path)
}
