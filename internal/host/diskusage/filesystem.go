package diskusage

import (
	"io/fs"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Filesystem is a mounted filesystem.
type Filesystem struct {
	Mountpoint   string
	Major, Minor uint32
}

// FilesystemOf finds the filesystem that holds a path. It looks at no other mount, so a dead one cannot hang it.
func FilesystemOf(path string) (Filesystem, error) {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return Filesystem{}, err
	}
	var found Filesystem
	for {
		var stat unix.Statx_t
		if err := unix.Statx(unix.AT_FDCWD, path, statFlags, unix.STATX_TYPE, &stat); err != nil {
			return Filesystem{}, &fs.PathError{Op: "statx", Path: path, Err: err}
		}
		if found.Mountpoint != "" && (stat.Dev_major != found.Major || stat.Dev_minor != found.Minor) {
			return found, nil
		}
		found = Filesystem{Mountpoint: path, Major: stat.Dev_major, Minor: stat.Dev_minor}
		if stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 || path == filepath.Dir(path) {
			return found, nil
		}
		path = filepath.Dir(path)
	}
}

// Capacity is a filesystem's size.
type Capacity struct{ Bytes, Inodes, FreeInodes uint64 }

// Capacity asks the kernel for the filesystem's size.
func (f Filesystem) Capacity() (Capacity, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(f.Mountpoint, &stat); err != nil {
		return Capacity{}, &fs.PathError{Op: "statfs", Path: f.Mountpoint, Err: err}
	}
	return Capacity{Bytes: stat.Blocks * uint64(stat.Frsize), Inodes: stat.Files, FreeInodes: stat.Ffree}, nil
}
