package unpack

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/pkg/archive"
	"github.com/containerd/continuity/fs"
)

// errAgain ends a first attempt at a layer whose result would differ from that of containerd's own unpack, one
// layer after another. The second attempt is made in the layer's turn.
var errAgain = errors.New("the layer must be unpacked again")

const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
)

// A target is the directory of a snapshot.
type target struct {
	dir string
	// lowest is set for an image's first layer. lowers are the directories of the layers below, top first, if they are known.
	lowest bool
	lowers []string
	// again is set for the second attempt.
	again bool
}

func (t target) lacksLowers() bool { return !t.lowest && t.lowers == nil }

// An extraction is containerd's archive.Apply, with a filter that sees each entry first.
type extraction struct {
	target
	writer  *entryWriter
	dirs    dirTimes
	entries int
}

// extract returns the number of entries in the archive.
func extract(ctx context.Context, to target, stream io.Reader) (int, error) {
	writer, err := newEntryWriter(to.dir, stream)
	if err != nil {
		return 0, err
	}
	defer writer.close()
	e := &extraction{target: to, writer: writer}
	options := []archive.ApplyOpt{archive.WithFilter(e.filter)}
	// These are the daemon's options (apply in core/diff/apply/apply_linux.go).
	if !to.lowest {
		options = append(options, archive.WithConvertWhiteout(archive.OverlayConvertWhiteout), archive.WithParents(to.lowers))
	}
	if _, err = archive.Apply(ctx, to.dir, writer, options...); err == nil {
		err = e.dirs.apply(to.dir, writer)
	}
	if err != nil {
		return 0, fmt.Errorf("extract it: %w", err)
	}
	return e.entries, nil
}

// filter returns false for an entry that it has written itself.
func (e *extraction) filter(header *tar.Header) (bool, error) {
	e.entries++
	e.dirs.add(header)
	if !e.lowest || !e.again {
		if written, err := e.writer.write(header); written || err != nil {
			return false, err
		}
	}
	// Apply may now replace any directory.
	defer e.writer.leaveDir()
	parent, name := filepath.Split(header.Name)
	switch {
	case e.lacksLowers() && !e.writer.enterDir(parent):
		// A directory that the layer does not list takes its owner and mode from the layers below. containerd's
		// parallel unpack makes it root's with mode 0755, which breaks /tmp, say.
		if _, err := e.readDir(parent, 0); err != nil {
			return false, errAgain
		}
	case e.lowest && !e.again && name == opaqueMarker:
		// In the lowest layer Apply removes what it has not written itself from an opaque directory.
		if names, _ := e.readDir(parent, 1); len(names) > 0 {
			return false, errAgain
		}
	}
	return true, nil
}

// readDir opens a directory where Apply would look for it, and reads so many names.
func (e *extraction) readDir(name string, count int) ([]string, error) {
	path, err := fs.RootPath(e.dir, name)
	if err != nil {
		return nil, err
	}
	dir, err := os.OpenFile(path, dirFlags, 0)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	if count == 0 {
		return nil, nil
	}
	return dir.Readdirnames(count)
}
