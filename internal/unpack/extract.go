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

// errNeedsLowers means that a layer has a file in a directory which it does not list. Such a directory takes its owner
// and mode from the layers below. containerd's parallel unpack makes it root's with mode 0755, which breaks /tmp, say.
var errNeedsLowers = errors.New("the layer depends on those below it")

// A target is the directory of a snapshot.
type target struct {
	dir string
	// lowest is set for an image's first layer. lowers are the directories of the layers below, top first, if they are known.
	lowest bool
	lowers []string
}

func (t target) lacksLowers() bool { return !t.lowest && t.lowers == nil }

func extract(ctx context.Context, to target, stream io.Reader) (entries int, err error) {
	var known string
	options := []archive.ApplyOpt{archive.WithFilter(func(header *tar.Header) (bool, error) {
		entries++
		parent, _ := filepath.Split(header.Name)
		if !to.lacksLowers() || parent == known {
			return true, nil
		}
		resolved, err := fs.RootPath(to.dir, parent)
		if err != nil {
			return false, err
		}
		if _, err := os.Lstat(resolved); err != nil {
			return false, errNeedsLowers
		}
		if known = ""; resolved == filepath.Join(to.dir, parent) {
			known = parent
		}
		return true, nil
	})}
	if !to.lowest {
		options = append(options, archive.WithConvertWhiteout(archive.OverlayConvertWhiteout), archive.WithParents(to.lowers))
	}
	if _, err := archive.Apply(ctx, to.dir, stream, options...); err != nil {
		return 0, fmt.Errorf("extract it: %w", err)
	}
	return entries, nil
}
