package docker

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"io"
	"os"

	"github.com/docker/docker/api/types/container"
	"github.com/moby/sys/user"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// Accounts implements backend.ImageFiles.
func (b *Backend) Accounts(ctx context.Context, image *backend.Image) (backend.Accounts, error) {
	var accounts backend.Accounts
	d, err := b.daemon()
	if err != nil {
		return accounts, err
	}
	err = b.withScratch(ctx, d, image.ID, func(id string) error {
		// To name any file's owner in an archive, Docker 20.10 opens all of these, and a FIFO would hang it.
		for _, name := range []string{"/etc/passwd", "/etc/group", "/etc/nsswitch.conf"} {
			// A failed stat carries no message, so ignore it here. The read below fails too, and says why.
			if _, info, err := d.resolvePath(ctx, id, name); err == nil {
				if err := backend.CheckAccountsFile(name, info.Mode, info.Size); err != nil {
					return err
				}
			}
		}
		return accounts.Load(func(name string) ([]byte, error) { return d.readFile(ctx, id, name) })
	})
	if err != nil {
		return backend.Accounts{}, err
	}
	if root, err := user.GetExecUser("", nil, bytes.NewReader(accounts.Passwd), bytes.NewReader(accounts.Group)); err == nil && root.Uid == 0 {
		b.images.edit(image.ID, func(entry *imageEntry) { entry.root = root })
	}
	return accounts, nil
}

// readFile returns nil for a missing file.
func (d *daemon) readFile(ctx context.Context, id, name string) ([]byte, error) {
	var content []byte
	var info container.PathStat
	read := func(stat container.PathStat, archive *tar.Reader) (err error) {
		if info = stat; backend.CheckAccountsFile(name, info.Mode, info.Size) != nil {
			return nil
		}
		if _, err = archive.Next(); err == nil {
			content, err = io.ReadAll(io.LimitReader(archive, backend.MaxAccountsFile))
		}
		return err
	}
	err := d.readArchive(ctx, id, name, read)
	if err == nil && info.Mode&os.ModeSymlink != 0 {
		err = d.readArchive(ctx, id, info.LinkTarget, read)
	}
	switch {
	case missingBesides(err, id), errclass.Mentions(err, "not a directory"):
		return nil, nil
	case errclass.Mentions(err, "too many links", "too many levels"):
		return nil, errclass.Invalid.Errorf("the image's %s is a loop of links", name)
	case err != nil:
		return nil, fmt.Errorf("read the image's %s: %w", name, err)
	}
	return content, backend.CheckAccountsFile(name, info.Mode, info.Size)
}
