package unpack

import (
	"archive/tar"
	"encoding/binary"
	"io/fs"
	"path/filepath"
	"strings"
	"time"

	continuityfs "github.com/containerd/continuity/fs"
	"golang.org/x/sys/unix"
)

// dirTimes are set when a layer is done, since each new file changes its directory's. They include those of the
// directories that Apply made, because the last entry for a name wins.
//
// Nothing else in memory grows with a layer of plain files, so a directory is stored as its difference from the one before.
type dirTimes struct {
	// differences has four varints for a directory: the change in modified, accessed less modified, and the
	// lengths of the name's shared prefix and of its rest. The rest of the name follows them.
	differences []byte
	last        dirTime
}

type dirTime struct {
	name               string
	accessed, modified int64
}

// add leaves out the entries that Apply ignores.
func (d *dirTimes) add(header *tar.Header) {
	if name := filepath.Base(header.Name); header.Typeflag == tar.TypeDir && isPlainName(name) {
		d.push(dirTime{header.Name, nanoseconds(accessTime(header)), nanoseconds(header.ModTime)})
	}
}

func (d *dirTimes) push(dir dirTime) {
	shared := 0
	for shared < min(len(dir.name), len(d.last.name)) && dir.name[shared] == d.last.name[shared] {
		shared++
	}
	for _, number := range []int64{dir.modified - d.last.modified, dir.accessed - dir.modified, int64(shared), int64(len(dir.name) - shared)} {
		d.differences = binary.AppendVarint(d.differences, number)
	}
	d.differences, d.last = append(d.differences, dir.name[shared:]...), dir
}

// all yields what push was given, in order.
func (d *dirTimes) all(yield func(dirTime) bool) {
	rest := d.differences
	next := func() int64 {
		number, size := binary.Varint(rest)
		rest = rest[size:]
		return number
	}
	for dir := (dirTime{}); len(rest) > 0; {
		dir.modified += next()
		dir.accessed = dir.modified + next()
		shared, added := next(), next()
		dir.name, rest = dir.name[:shared]+string(rest[:added]), rest[added:]
		if !yield(dir) {
			return
		}
	}
}

func (d *dirTimes) apply(root string, writer *entryWriter) error {
	for dir := range d.all {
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
