// Package diskusage measures directory trees, a little at a time.
package diskusage

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// openDepth is how many of the directories above the current one stay open, besides the root.
	openDepth = 4
	blockSize = 512

	openFlags = unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC
	statFlags = unix.AT_SYMLINK_NOFOLLOW | unix.AT_NO_AUTOMOUNT | unix.AT_STATX_DONT_SYNC
	statMask  = unix.STATX_TYPE | unix.STATX_INO | unix.STATX_NLINK | unix.STATX_BLOCKS
)

// Usage is the disk that a tree takes, its root included.
type Usage struct{ Bytes, Inodes uint64 }

// Walk is one count of a tree, which may change meanwhile. It counts hard links once, follows no
// symbolic link and enters no mount. It builds no paths and holds few descriptors, so a tree may be
// deeper than PATH_MAX or the descriptor limit. It is not safe for concurrent use.
type Walk struct {
	device uint64
	stack  []directory
	// links counts, for each inode with several hard links, those not yet seen. At zero the entry is dropped, to save memory.
	links map[uint64]uint32
	usage Usage
}

// directory is one level of the way down.
type directory struct {
	// fd is -1 while the walk is more than openDepth levels below. leave reopens it through "..".
	fd    int
	inode uint64
	// offset is where the listing goes on.
	offset int64
	// children are the directories in the last part listed that are yet to be entered.
	children []string
}

// Start begins a walk, which must be closed.
func Start(root string) (*Walk, error) {
	fd, err := unix.Open(root, openFlags, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: root, Err: err}
	}
	stat, err := statOpen(fd)
	if err != nil {
		return nil, errors.Join(&fs.PathError{Op: "statx", Path: root, Err: err}, unix.Close(fd))
	}
	w := &Walk{device: deviceOf(&stat), links: map[uint64]uint32{}, stack: []directory{{fd: fd, inode: stat.Ino}}}
	w.count(&stat)
	return w, nil
}

// Usage returns what has been counted so far.
func (w *Walk) Usage() Usage { return w.usage }

// Step does a short piece of the walk, some hundred files at most, and reports whether any is left.
func (w *Walk) Step() (more bool, err error) {
	if len(w.stack) == 0 {
		return false, nil
	}
	dir := &w.stack[len(w.stack)-1]
	if last := len(dir.children) - 1; last >= 0 {
		name := dir.children[last]
		dir.children = dir.children[:last]
		return true, w.enter(dir.fd, name)
	}
	listed, err := w.list(dir)
	if !listed && err == nil {
		err = w.leave()
	}
	return len(w.stack) > 0, err
}

var listings = sync.Pool{New: func() any { return new([4096]byte) }}

// The layout of the kernel's linux_dirent64.
const direntOffset, direntLength, direntType, direntName = 8, 16, 18, 19

// list counts the next part of a directory, and reports whether there was one.
func (w *Walk) list(dir *directory) (bool, error) {
	buffer, _ := listings.Get().(*[4096]byte)
	defer listings.Put(buffer)
	n, err := unix.Getdents(dir.fd, buffer[:])
	if err != nil || n == 0 {
		return false, unlessChanged(err)
	}
	for entries := buffer[:n]; len(entries) > 0; {
		entry := entries[:binary.NativeEndian.Uint16(entries[direntLength:])]
		entries = entries[len(entry):]
		dir.offset = int64(binary.NativeEndian.Uint64(entry[direntOffset:]))
		name, _, _ := bytes.Cut(entry[direntName:], []byte{0})
		if string(name) == "." || string(name) == ".." {
			continue
		}
		var stat unix.Statx_t
		if entry[direntType] == unix.DT_DIR {
			stat.Mode = unix.S_IFDIR
		} else if err := unix.Statx(dir.fd, string(name), statFlags, statMask, &stat); err != nil {
			if err = unlessChanged(err); err != nil {
				return false, err
			}
			continue
		}
		if stat.Mode&unix.S_IFMT == unix.S_IFDIR {
			dir.children = append(dir.children, string(name))
		} else if w.inside(&stat) {
			w.count(&stat)
		}
	}
	return true, nil
}

func (w *Walk) enter(parent int, name string) error {
	fd, err := unix.Openat(parent, name, openFlags|unix.O_NOFOLLOW, 0)
	if err != nil {
		return unlessChanged(err)
	}
	stat, err := statOpen(fd)
	if err != nil || !w.inside(&stat) {
		return errors.Join(unlessChanged(err), unix.Close(fd))
	}
	w.count(&stat)
	w.stack = append(w.stack, directory{fd: fd, inode: stat.Ino})
	if far := len(w.stack) - 2 - openDepth; far > 0 {
		w.stack[far].close()
	}
	return nil
}

// leave goes up one level. If a move has put another directory there, which might be outside the
// tree, it goes back to the root instead.
func (w *Walk) leave() error {
	child := w.stack[len(w.stack)-1]
	defer child.close()
	w.stack = w.stack[:len(w.stack)-1]
	if len(w.stack) == 0 || w.stack[len(w.stack)-1].fd >= 0 {
		return nil
	}
	parent := &w.stack[len(w.stack)-1]
	fd, err := unix.Openat(child.fd, "..", openFlags, 0)
	if err == nil {
		parent.fd = fd
		var stat unix.Statx_t
		if stat, err = statOpen(fd); err == nil && stat.Ino == parent.inode && w.inside(&stat) {
			// A deleted directory has no offsets, and lists as empty.
			if stat.Nlink > 0 {
				_, err = unix.Seek(fd, parent.offset, io.SeekStart)
			}
			return err
		}
	}
	w.unwind(1)
	return unlessChanged(err)
}

func (w *Walk) inside(stat *unix.Statx_t) bool {
	return deviceOf(stat) == w.device && stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT == 0
}

func (w *Walk) count(stat *unix.Statx_t) {
	if unseen, counted := w.links[stat.Ino]; counted {
		if w.links[stat.Ino]--; unseen == 1 {
			delete(w.links, stat.Ino)
		}
		return
	}
	if stat.Nlink > 1 && stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		w.links[stat.Ino] = stat.Nlink - 1
	}
	w.usage.Inodes++
	w.usage.Bytes += stat.Blocks * blockSize
}

// Close releases the walk's descriptors.
func (w *Walk) Close() { w.unwind(0) }

func (w *Walk) unwind(depth int) {
	for i := depth; i < len(w.stack); i++ {
		w.stack[i].close()
	}
	w.stack = w.stack[:depth]
}

func (d *directory) close() {
	if d.fd >= 0 {
		_ = unix.Close(d.fd)
		d.fd = -1
	}
}

// unlessChanged drops the errors that only mean that an entry was deleted or replaced.
func unlessChanged(err error) error {
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) {
		return nil
	}
	return err
}

func statOpen(fd int) (stat unix.Statx_t, err error) {
	err = unix.Statx(fd, "", unix.AT_EMPTY_PATH|statFlags, statMask, &stat)
	return stat, err
}

func deviceOf(stat *unix.Statx_t) uint64 { return unix.Mkdev(stat.Dev_major, stat.Dev_minor) }
