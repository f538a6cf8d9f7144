package contract

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// pullTree is all that can be seen of the files below a directory, by path.
type pullTree map[string]pullFile

type pullFile struct {
	// Mode is in octal, and has the type too.
	Mode     string
	UID, GID uint32
	// Content is a file's digest, a link's target or a device's numbers.
	Content, Xattrs string
	// SameAs is the first path that has this inode.
	SameAs string
	Links  uint64
	Mtime  time.Time
}

func pullReadTree(t *testing.T, root string) pullTree {
	t.Helper()
	tree, inodes := pullTree{}, map[[2]uint64]string{}
	require.NoError(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		name := "." + strings.TrimPrefix(path, root)
		var stat unix.Stat_t
		if err := unix.Lstat(path, &stat); errors.Is(err, unix.ENOENT) {
			// overlayfs lists a whiteout in a directory that only one layer has.
			tree[name] = pullFile{Content: "listed, but absent"}
			return nil
		} else if err != nil {
			return err
		}
		file := pullFile{Mode: fmt.Sprintf("%06o", stat.Mode), UID: stat.Uid, GID: stat.Gid, Mtime: time.Unix(stat.Mtim.Unix())}
		if stat.Mode&unix.S_IFMT != unix.S_IFDIR {
			inode := [2]uint64{stat.Dev, stat.Ino}
			if inodes[inode] == "" {
				inodes[inode] = name
			}
			file.SameAs, file.Links = inodes[inode], uint64(stat.Nlink) //nolint:unconvert // It is narrower on arm64.
		}
		if file.Content, err = pullReadContent(path, &stat); err != nil {
			return err
		}
		file.Xattrs, err = pullReadXattrs(path)
		tree[name] = file
		return err
	}))
	return tree
}

func pullReadContent(path string, stat *unix.Stat_t) (string, error) {
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		content, err := os.ReadFile(path)
		return fmt.Sprintf("%d bytes, %.8x", len(content), sha256.Sum256(content)), err
	case unix.S_IFLNK:
		return os.Readlink(path)
	case unix.S_IFCHR, unix.S_IFBLK:
		return fmt.Sprint(unix.Major(stat.Rdev), ":", unix.Minor(stat.Rdev)), nil
	}
	return "", nil
}

func pullReadXattrs(path string) (string, error) {
	buffer := make([]byte, 4096)
	size, err := unix.Llistxattr(path, buffer)
	if err != nil {
		return "", fmt.Errorf("list the xattrs of %s: %w", path, err)
	}
	var xattrs []string
	for name := range strings.FieldsFuncSeq(string(buffer[:size]), func(r rune) bool { return r == 0 }) {
		size, err := unix.Lgetxattr(path, name, buffer)
		if err != nil {
			return "", fmt.Errorf("read %s of %s: %w", name, path, err)
		}
		xattrs = append(xattrs, fmt.Sprintf("%s=%q", name, buffer[:size]))
	}
	slices.Sort(xattrs)
	return strings.Join(xattrs, " "), nil
}

// differences says where got is not like want. It overlooks an mtime of want's that is after unsetAfter.
func (want pullTree) differences(got pullTree, unsetAfter time.Time) (lines []string) {
	all := maps.Clone(want)
	maps.Copy(all, got)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		wanted, found := want[name], got[name]
		if wanted.Mtime.After(unsetAfter) {
			wanted.Mtime, found.Mtime = time.Time{}, time.Time{}
		}
		if wanted != found {
			lines = append(lines, fmt.Sprintf("%s\n  want %+v\n  got  %+v\n", name, wanted, found))
		}
	}
	return lines
}
