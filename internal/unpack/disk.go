package unpack

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	// flushEvery is how much a layer writes before the kernel is told to begin on it. The sync at the end then has little left.
	flushEvery = 32 << 20
	// fewEntries is the most that are synced one by one. That costs a flush of the disk's cache for each, but unlike a
	// sync of the filesystem it does not wait for what pods and larger pulls have written.
	fewEntries = 128
)

// A disk makes a layer's files durable. The daemon syncs its record of a commit, so without this a power cut could
// leave a snapshot with empty files (https://github.com/containerd/containerd/pull/9401).
type disk struct {
	// dir is open from the start, because syncfs reports the write errors since then.
	dir     *os.File
	entries int

	unflushed int
	flushing  atomic.Bool
}

func openDisk(dir string) (*disk, error) {
	opened, err := os.Open(dir)
	if err != nil {
		return nil, fmt.Errorf("open its snapshot (criserver must see containerd's files at the same paths): %w", err)
	}
	return &disk{dir: opened}, nil
}

// close does not wait for a sync that is still running.
func (d *disk) close() { go d.dir.Close() }

func (d *disk) wrote(bytes int) {
	if d.unflushed += bytes; d.unflushed < flushEvery || !d.flushing.CompareAndSwap(false, true) {
		return
	}
	d.unflushed = 0
	go func() {
		defer d.flushing.Store(false)
		// A descriptor of its own leaves any error for the last sync to find.
		_ = SyncFilesystemOf(d.dir.Name())
	}()
}

func (d *disk) sync(ctx context.Context) error {
	// A sync cannot be interrupted.
	done := make(chan error, 1)
	go func() {
		if d.entries <= fewEntries {
			done <- syncEach(d.dir.Name())
		} else {
			done <- syncFilesystem(d.dir)
		}
	}()
	select {
	case <-ctx.Done():
		return ctx.Err()
	case err := <-done:
		if err != nil {
			return fmt.Errorf("sync its files: %w", err)
		}
		return nil
	}
}

// SyncFilesystemOf waits until all that was written to a directory's filesystem is on the disk.
func SyncFilesystemOf(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	return syncFilesystem(dir)
}

func syncFilesystem(dir *os.File) error {
	raw, err := dir.SyscallConn()
	if err != nil {
		return err
	}
	var failure error
	err = raw.Control(func(fd uintptr) { failure = unix.Syncfs(int(fd)) })
	return errors.Join(err, failure)
}

// syncEach syncs a tree, and the two directories above it that the snapshotter has just changed. Links and
// devices cannot be synced, and the filesystem's journal commits them with their directory.
func syncEach(root string) error {
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() && !entry.Type().IsRegular() {
			return err
		}
		return syncFile(path)
	})
	return errors.Join(err, syncFile(filepath.Dir(root)), syncFile(filepath.Dir(filepath.Dir(root))))
}

func syncFile(path string) error {
	// The access time is the image's.
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NOATIME, 0)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}
