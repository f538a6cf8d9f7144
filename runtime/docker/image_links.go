package docker

import (
	"archive/tar"
	"context"
	"io/fs"
	"path"

	"github.com/docker/docker/api/types/container"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// ReadLinks implements backend.ImageFiles.
func (b *Backend) ReadLinks(ctx context.Context, image *backend.Image, read func(backend.Readlink) error) error {
	d, err := b.daemon()
	if err != nil {
		return err
	}
	return b.withScratch(ctx, d, image.ID, func(id string) error {
		return read(func(name string) (backend.Entry, error) { return d.readEntry(ctx, id, name) })
	})
}

func (d *daemon) readEntry(ctx context.Context, id, name string) (backend.Entry, error) {
	if len(path.Base(name)) > unix.NAME_MAX {
		return backend.Entry{}, nil
	}
	info, err := d.statPath(ctx, id, name)
	if err == nil && info.Mode&fs.ModeSymlink == 0 {
		return backend.Entry{Dir: info.Mode.IsDir()}, nil
	}
	// A stat gives only the end of a chain of links (containerStatPath in moby's daemon/archive_unix.go), but
	// the core needs each step, since a mount may cover one. An archive has the link's own text. Unlike a
	// stat, its failure also has a message, so a missing container is not cached as a missing file.
	var entry backend.Entry
	err = d.readArchive(ctx, id, name, func(_ container.PathStat, archive *tar.Reader) error {
		header, err := archive.Next()
		if err == nil && header.Typeflag == tar.TypeSymlink {
			entry.Link = header.Linkname
		}
		entry.Dir = err == nil && header.Typeflag == tar.TypeDir
		return err
	})
	switch {
	case missingBesides(err, id):
		return backend.Entry{}, nil
	case errclass.Mentions(err, "too many links"):
		// Docker describes no link that is part of a loop. One that leads to itself has the same effect.
		return backend.Entry{Link: name}, nil
	}
	return entry, err
}
