package crilog

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/criserver/criserver/internal/errclass"
)

// logName is a log's path, and the directory that it must stay inside.
type logName struct{ dir, path string }

func (n logName) String() string { return filepath.Join(n.dir, n.path) }

// logFile is an open CRI log.
type logFile struct {
	file *os.File
	id   fileID
	// torn is the length of an incomplete record at the end, which must go before the next write.
	torn int64
}

// create opens the log, making it and its directories if need be.
func (n logName) create() (*logFile, error) {
	if err := os.MkdirAll(n.dir, 0o755); err != nil {
		return nil, fmt.Errorf("make the log directory: %w", err)
	}
	root, err := os.OpenRoot(n.dir)
	if err != nil {
		return nil, fmt.Errorf("open the log directory: %w", err)
	}
	defer func() { _ = root.Close() }()
	var log *logFile
	if err = root.MkdirAll(filepath.Dir(n.path), 0o755); err == nil {
		log, err = openLog(root, n.path, os.O_CREATE)
	}
	if err == nil {
		return log, nil
	}
	err = fmt.Errorf("open log_path %q inside %s: %w", n.path, n.dir, err)
	// These errors are the request's fault. One with no errno comes from os.Root, for a path that leads out of
	// the directory, or from openLog, for a file that is not regular.
	if errno, _ := errors.AsType[syscall.Errno](err); errno == 0 || errno == syscall.EEXIST || errno == syscall.EISDIR ||
		errno == syscall.ENOTDIR || errno == syscall.ELOOP || errno == syscall.ENAMETOOLONG || errno == syscall.EINVAL {
		err = errclass.Invalid.Wrap(err)
	}
	return nil, err
}

// createIfDirExists does not bring back a directory that kubelet has cleaned away.
func (n logName) createIfDirExists() (*logFile, error) {
	if _, err := os.Stat(filepath.Dir(n.String())); err != nil {
		return nil, err
	}
	return n.create()
}

func openLog(root *os.Root, path string, flags int) (*logFile, error) {
	if info, err := root.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	file, err := root.OpenFile(path, flags|os.O_RDWR|os.O_APPEND|syscall.O_NONBLOCK, 0o640)
	if err != nil {
		return nil, err
	}
	id, err := identify(file)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &logFile{file: file, id: id}, nil
}

// find opens the file that was the log, under its own name or one that it was rotated to. It returns
// nil only for a file that is known to be gone, because the caller then starts a new log and could repeat lines.
func (n logName) find(id fileID) (*logFile, error) {
	root, err := os.OpenRoot(n.dir)
	if err != nil {
		return nil, unlessGone(err)
	}
	defer func() { _ = root.Close() }()
	dir, base := filepath.Dir(n.path), filepath.Base(n.path)
	entries, err := fs.ReadDir(root.FS(), dir)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), base) && inodeOf(entry) != id.Inode {
			continue
		}
		log, openErr := openLog(root, filepath.Join(dir, entry.Name()), 0)
		if openErr == nil && log.id == id {
			return log, nil
		}
		log.close()
		if entry.Type().IsRegular() {
			err = errors.Join(unlessGone(err), unlessGone(openErr))
		}
	}
	return nil, unlessGone(err)
}

func unlessGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// renamedBack opens a file that was the log, if it has the log's name again.
func (n logName) renamedBack(id fileID) (*logFile, error) {
	old, err := n.find(id)
	if old == nil {
		return nil, err
	}
	if _, same := n.holds(old); !same {
		old.close()
		return nil, nil
	}
	return old, nil
}

func inodeOf(entry fs.DirEntry) uint64 {
	if info, err := entry.Info(); err == nil {
		if stat, ok := info.Sys().(*syscall.Stat_t); ok {
			return stat.Ino
		}
	}
	return 0
}

// holds reports whether the name exists, and whether it leads to log.
func (n logName) holds(log *logFile) (exists, same bool) {
	named, err := os.Stat(n.String())
	if err != nil {
		return false, false
	}
	own, err := log.file.Stat()
	return true, err == nil && os.SameFile(named, own)
}

// write appends records, and returns the length of those that went in whole.
func (l *logFile) write(records []byte) (int, error) {
	if err := l.truncateTorn(); err != nil {
		return 0, err
	}
	n, err := l.file.Write(records)
	if err == nil {
		return n, nil
	}
	whole := bytes.LastIndexByte(records[:n], '\n') + 1
	l.torn = int64(n - whole)
	return whole, errors.Join(err, l.truncateTorn())
}

func (l *logFile) unlinked() bool {
	var stat syscall.Stat_t
	return syscall.Fstat(int(l.file.Fd()), &stat) == nil && stat.Nlink == 0
}

// continueWith cuts the file to end bytes, and appends all of next. The cut removes what a failed earlier attempt appended.
func (l *logFile) continueWith(next *logFile, end int64) error {
	size, err := l.size()
	if err != nil {
		return err
	}
	l.torn = max(size-end, 0)
	length, err := next.size()
	if err = errors.Join(err, l.truncateTorn()); err == nil {
		_, err = io.Copy(l.file, io.NewSectionReader(next.file, 0, length))
	}
	return err
}

// truncateTorn removes the incomplete record that a failed write or a crash left at the end.
func (l *logFile) truncateTorn() error {
	if l.torn == 0 {
		return nil
	}
	size, err := l.size()
	if err == nil {
		err = l.file.Truncate(size)
	}
	if err == nil {
		l.torn = 0
	}
	return err
}

// size returns the length of the whole records. It asks the kernel, as others may truncate a log.
func (l *logFile) size() (int64, error) {
	size, err := l.file.Seek(0, io.SeekEnd)
	return max(size-l.torn, 0), err
}

// scan visits each line from an offset on, and removes an incomplete one at the end.
func (l *logFile) scan(from int64, visit func(line []byte)) error {
	b := takeBatch()
	defer b.release()
	for buffer := b.in; ; {
		n, err := l.file.ReadAt(buffer, from)
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		whole := bytes.LastIndexByte(buffer[:n], '\n') + 1
		for line := range bytes.Lines(buffer[:whole]) {
			visit(line[:len(line)-1])
		}
		switch {
		case n < len(buffer):
			l.torn = int64(n - whole)
			return l.truncateTorn()
		case whole == 0 && n < longestRecord:
			buffer = make([]byte, min(4*n, longestRecord))
		case whole == 0:
			from += int64(n)
		default:
			from += int64(whole)
		}
	}
}

// last returns the log's last line, or nothing for an empty log.
func (l *logFile) last() ([]byte, error) {
	size, err := l.size()
	if err != nil || size == 0 {
		return nil, err
	}
	var last []byte
	err = l.scan(max(size-longestRecord, 0), func(line []byte) { last = append(last[:0], line...) })
	return last, err
}

func (l *logFile) close() {
	if l != nil {
		_ = l.file.Close()
	}
}
