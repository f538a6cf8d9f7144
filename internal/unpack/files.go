package unpack

import (
	"archive/tar"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"math"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const dirFlags = unix.O_RDONLY | unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_NOATIME | unix.O_CLOEXEC

// A fileWriter writes the entries that make up most of a layer: new regular files in directories that exist. For
// each, archive.Apply would look up every parent twice, and keep the name in memory. Any other entry is left to Apply.
//
// Nothing here can leave the root. The kernel opens the directory beneath it and through no link. The file's name is
// one component, O_EXCL makes a new file and follows no link, and the later steps act on that file.
type fileWriter struct {
	root int
	// dir is the open directory called dirName, or -1.
	dir     int
	dirName string

	// stream is the archive. taken counts the bytes that were read from it behind the tar reader's back.
	stream io.Reader
	taken  int64
	buffer []byte
}

func newFileWriter(root string, stream io.Reader) (*fileWriter, error) {
	fd, err := unix.Open(root, dirFlags, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: root, Err: err}
	}
	return &fileWriter{root: fd, dir: -1, stream: stream, buffer: make([]byte, bufferSize)}, nil
}

func (w *fileWriter) close() {
	w.leaveDir()
	_ = unix.Close(w.root)
}

// Read is for Apply's tar reader. That does not buffer, so its filter finds the stream at the entry's content. If the
// filter takes the content, the reader still means to skip it, and gets as many bytes of no meaning.
func (w *fileWriter) Read(p []byte) (int, error) {
	if w.taken == 0 {
		return w.stream.Read(p)
	}
	n := min(int64(len(p)), w.taken)
	w.taken -= n
	return int(n), nil
}

// enterDir reports false if the directory is missing or lies behind a link, and on Linux before 5.6.
func (w *fileWriter) enterDir(name string) bool {
	if w.dir >= 0 && name == w.dirName {
		return true
	}
	w.leaveDir()
	// Apply takes an absolute name as relative to the root.
	fd, err := unix.Openat2(w.root, cmp.Or(strings.TrimPrefix(name, "/"), "."), &unix.OpenHow{
		Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS,
	})
	if err == nil {
		w.dir, w.dirName = fd, name
	}
	return err == nil
}

func (w *fileWriter) leaveDir() {
	if w.dir >= 0 {
		_ = unix.Close(w.dir)
		w.dir = -1
	}
}

// write reports false, and has changed nothing, if the entry is left to Apply. Apply has cleaned its name.
func (w *fileWriter) write(header *tar.Header) (bool, error) {
	parent, name := filepath.Split(header.Name)
	if !isPlainFile(header) || strings.HasPrefix(name, ".wh.") || !w.enterDir(parent) {
		return false, nil
	}
	fd, err := unix.Openat(w.dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		// The name is taken, or Apply meets the same error.
		return false, nil //nolint:nilerr // See above.
	}
	if err = errors.Join(w.fill(fd, name, header), unix.Close(fd)); err != nil {
		return true, &fs.PathError{Op: "write", Path: header.Name, Err: err}
	}
	return true, nil
}

// maxName keeps a file's whole path within what Apply and the daemon can name.
const maxName = unix.PathMax / 2

// isPlainFile is false for a file with extended attributes or holes, and for times that Apply would replace.
func isPlainFile(header *tar.Header) bool {
	for key := range header.PAXRecords {
		if strings.HasPrefix(key, "SCHILY.xattr.") || strings.HasPrefix(key, "GNU.sparse.") {
			return false
		}
	}
	return header.Typeflag == tar.TypeReg && len(header.Name) < maxName && isPlainTime(header.ModTime) && isPlainTime(accessTime(header))
}

func isPlainTime(t time.Time) bool { return t.Unix() >= 0 && t.Unix() < math.MaxInt32 }

func accessTime(header *tar.Header) time.Time {
	if header.AccessTime.Before(header.ModTime) {
		return header.ModTime
	}
	return header.AccessTime
}

func (w *fileWriter) fill(fd int, name string, header *tar.Header) error {
	for w.taken < header.Size {
		n, err := io.ReadFull(w.stream, w.buffer[:min(header.Size-w.taken, bufferSize)])
		if errors.Is(err, io.EOF) {
			err = io.ErrUnexpectedEOF
		}
		if err == nil {
			err = writeAll(fd, w.buffer[:n])
		}
		if err != nil {
			return err
		}
		w.taken += int64(n)
	}
	// A change of owner clears the set-ID bits, so it comes first.
	if err := unix.Fchown(fd, header.Uid, header.Gid); err != nil {
		return err
	}
	if err := unix.Fchmod(fd, uint32(header.Mode&0o7777)); err != nil {
		return err
	}
	times := []unix.Timespec{unix.NsecToTimespec(accessTime(header).UnixNano()), unix.NsecToTimespec(header.ModTime.UnixNano())}
	return unix.UtimesNanoAt(w.dir, name, times, unix.AT_SYMLINK_NOFOLLOW)
}

func writeAll(fd int, data []byte) error {
	for len(data) > 0 {
		n, err := unix.Write(fd, data)
		if err != nil && !errors.Is(err, unix.EINTR) {
			return err
		}
		data = data[max(n, 0):]
	}
	return nil
}
