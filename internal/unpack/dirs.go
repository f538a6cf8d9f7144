package unpack

import (
	"archive/tar"
	"io/fs"
	"path/filepath"
	"strings"
	"time"

	continuityfs "github.com/containerd/continuity/fs"
	"golang.org/x/sys/unix"
)

// dirTimes are set when a layer is done, since each new file changes its directory's. They include those of the
// directories that Apply made, because the last entry for a name wins.
type dirTimes []dirTime

type dirTime struct {
	name               string
	accessed, modified int64
}

// add leaves out the entries that Apply ignores.
func (d *dirTimes) add(header *tar.Header) {
	if name := filepath.Base(header.Name); header.Typeflag == tar.TypeDir && isPlainName(name) {
		*d = append(*d, dirTime{header.Name, nanoseconds(accessTime(header)), nanoseconds(header.ModTime)})
	}
}

func (d dirTimes) apply(root string, writer *entryWriter) error {
	for _, dir := range d {
		at, path := unix.AT_FDCWD, "."
		var err error
		if writer.enterDir(dir.name) {
			at = writer.dir
		} else {
			// A later entry has replaced the directory, or it lies behind a link.
			path, err = continuityfs.RootPath(root, dir.name)
		}
		if err == nil {
			err = setTimes(at, path, dir.accessed, dir.modified)
		}
		if err != nil {
			return &fs.PathError{Op: "set the times of", Path: dir.name, Err: err}
		}
	}
	return nil
}

func isPlainName(name string) bool {
	return name != "" && name != "/" && name != "." && name != ".." && !strings.HasPrefix(name, whiteoutPrefix)
}

func setTimes(dir int, name string, accessed, modified int64) error {
	return unix.UtimesNanoAt(dir, name, []unix.Timespec{unix.NsecToTimespec(accessed), unix.NsecToTimespec(modified)}, unix.AT_SYMLINK_NOFOLLOW)
}

// accessTime and nanoseconds give the times that Apply would (pkg/archive/time.go in containerd).
func accessTime(header *tar.Header) time.Time {
	if header.AccessTime.Before(header.ModTime) {
		return header.ModTime
	}
	return header.AccessTime
}

func nanoseconds(t time.Time) int64 {
	if count := t.UnixNano(); count > 0 && time.Unix(0, count).Equal(t) {
		return count
	}
	return 0
}
