package unpack

import (
	"archive/tar"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

const dirFlags = unix.O_RDONLY | unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_NOATIME | unix.O_CLOEXEC

// An entryWriter writes the entries that make up most of a layer: new files and directories, in directories that exist.
// For each, archive.Apply would look up every parent twice, and keep its path in memory. Any other entry is left to Apply.
//
// Nothing here can leave the root. The kernel opens the parent beneath it and through no link. The entry's name is one
// component, it is created only if nothing has that name, and no later step follows a link.
type entryWriter struct {
	root int
	// dir is the open directory called dirName, or -1.
	dir     int
	dirName string

	// stream is the archive. taken counts the bytes that were read from it behind the tar reader's back.
	stream io.Reader
	taken  int64
	buffer []byte
}

func newEntryWriter(root string, stream io.Reader) (*entryWriter, error) {
	fd, err := unix.Open(root, dirFlags, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: root, Err: err}
	}
	return &entryWriter{root: fd, dir: -1, stream: stream, buffer: make([]byte, bufferSize)}, nil
}

func (w *entryWriter) close() {
	w.leaveDir()
	_ = unix.Close(w.root)
}

// Read is for Apply's tar reader. That does not buffer, so its filter finds the stream at the entry's content. If the
// filter takes the content, the reader still means to skip it, and gets as many bytes of no meaning.
func (w *entryWriter) Read(p []byte) (int, error) {
	if w.taken == 0 {
		return w.stream.Read(p)
	}
	n := min(int64(len(p)), w.taken)
	w.taken -= n
	return int(n), nil
}

// enterDir reports false if the directory is missing or lies behind a link, and on Linux before 5.6.
func (w *entryWriter) enterDir(name string) bool {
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

func (w *entryWriter) leaveDir() {
	if w.dir >= 0 {
		_ = unix.Close(w.dir)
		w.dir = -1
	}
}

// write reports false, and has changed nothing, if the entry is left to Apply. Apply has cleaned its name.
func (w *entryWriter) write(header *tar.Header) (bool, error) {
	parent, name := filepath.Split(header.Name)
	if !isPlain(header) || !isPlainName(name) || !w.enterDir(parent) {
		return false, nil
	}
	fd, created := w.create(name, header.Typeflag)
	if !created {
		return false, nil
	}
	if err := errors.Join(w.fill(fd, name, header), unix.Close(fd)); err != nil {
		return true, &fs.PathError{Op: "write", Path: header.Name, Err: err}
	}
	return true, nil
}

// create reports false if the name is taken, or for an error that Apply will meet too.
func (w *entryWriter) create(name string, kind byte) (fd int, created bool) {
	flags := unix.O_WRONLY | unix.O_CREAT | unix.O_EXCL | unix.O_CLOEXEC
	if kind == tar.TypeDir {
		if flags = dirFlags; unix.Mkdirat(w.dir, name, 0o700) != nil {
			return -1, false
		}
	}
	fd, err := unix.Openat(w.dir, name, flags, 0o600)
	return fd, err == nil
}

// maxName keeps an entry's whole path within what Apply and the daemon can name.
const maxName = unix.PathMax / 2

// isPlain is true for a regular file or a directory, unless it has extended attributes or holes.
func isPlain(header *tar.Header) bool {
	for key := range header.PAXRecords {
		if strings.HasPrefix(key, "SCHILY.xattr.") || strings.HasPrefix(key, "GNU.sparse.") {
			return false
		}
	}
	return len(header.Name) < maxName && (header.Typeflag == tar.TypeReg || header.Typeflag == tar.TypeDir && header.Size == 0)
}

func (w *entryWriter) fill(fd int, name string, header *tar.Header) error {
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
	return setTimes(w.dir, name, nanoseconds(accessTime(header)), nanoseconds(header.ModTime))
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
