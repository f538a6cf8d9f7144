package docker

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/network"
	"github.com/moby/sys/user"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// scratchPrefix begins the name of a container that exists only to read an image.
const scratchPrefix = "criserver_scratch_"

// Accounts reads an image's /etc/passwd and /etc/group.
func (b *Backend) Accounts(ctx context.Context, image *backend.Image) (backend.Accounts, error) {
	var accounts backend.Accounts
	d, err := b.daemon()
	if err != nil {
		return accounts, err
	}
	err = b.withScratch(ctx, d, image.ID, func(id string) (err error) {
		// To name any file's owner in an archive, Docker 20.10 opens all of these, and a FIFO would hang it.
		for _, name := range []string{"/etc/passwd", "/etc/group", "/etc/nsswitch.conf"} {
			// The answer to a stat has no message, so it is left to the read to explain a failure.
			if _, info, err := d.resolvePath(ctx, id, name); err == nil {
				if err := checkReadable(name, info); err != nil {
					return err
				}
			}
		}
		if accounts.Passwd, err = d.readFile(ctx, id, "/etc/passwd"); err == nil {
			accounts.Group, err = d.readFile(ctx, id, "/etc/group")
		}
		return err
	})
	if err != nil {
		return backend.Accounts{}, err
	}
	if root, err := user.GetExecUser("", nil, bytes.NewReader(accounts.Passwd), bytes.NewReader(accounts.Group)); err == nil && root.Uid == 0 {
		b.images.edit(image.ID, func(entry *imageEntry) { entry.root = root })
	}
	return accounts, nil
}

// withScratch lends read a container of the image, which is never started. Docker shows an image's files in no other way.
func (b *Backend) withScratch(ctx context.Context, d *daemon, imageID string, read func(id string) error) error {
	var random [32]byte
	_, _ = rand.Read(random[:])
	key := hex.EncodeToString(random[:])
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

// resolvePath follows links, which Docker does within the container.
func (d *daemon) resolvePath(ctx context.Context, id, path string) (string, container.PathStat, error) {
	stat := func() (container.PathStat, error) { return d.api.ContainerStatPath(ctx, id, path) }
	info, err := ask(d, "container_stat", stat)
	if err == nil && info.Mode&os.ModeSymlink != 0 {
		path = info.LinkTarget
		info, err = ask(d, "container_stat", stat)
	}
	return path, info, err
}

// readFile returns nil for a missing file.
func (d *daemon) readFile(ctx context.Context, id, name string) ([]byte, error) {
	var content []byte
	var info container.PathStat
	fetch := func(path string) error {
		return tell(d, "container_archive", func() error {
			archive, stat, err := d.api.CopyFromContainer(ctx, id, path)
			if err != nil {
				return err
			}
			defer archive.Close()
			if info = stat; checkReadable(name, info) != nil {
				return nil
			}
			files := tar.NewReader(archive)
			if _, err = files.Next(); err == nil {
				content, err = io.ReadAll(io.LimitReader(files, backend.MaxAccountsFile))
			}
			return err
		})
	}
	err := fetch(name)
	if err == nil && info.Mode&os.ModeSymlink != 0 {
		err = fetch(info.LinkTarget)
	}
	switch {
	case errors.Is(err, errclass.NotFound) && !says(err, "No such container: "+id), says(err, "not a directory"):
		return nil, nil
	case says(err, "too many links"), says(err, "too many levels"):
		return nil, errclass.Invalid.Errorf("the image's %s is a loop of links", name)
	case err != nil:
		return nil, fmt.Errorf("read the image's %s: %w", name, err)
	}
	return content, checkReadable(name, info)
}

func checkReadable(name string, info container.PathStat) error {
	switch {
	case !info.Mode.IsRegular():
		return errclass.Invalid.Errorf("the image's %s is not a regular file", name)
	case info.Size > backend.MaxAccountsFile:
		return errclass.Invalid.Errorf("the image's %s is larger than the limit of %d MiB", name, backend.MaxAccountsFile>>20)
	}
	return nil
}
