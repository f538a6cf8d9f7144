package bench

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/unpack"
	"github.com/criserver/criserver/test/testbed"
)

// diskWorkers is more than the cores, because freeing a file may wait for the disk to discard its blocks.
const diskWorkers = 16

// dataRoots gives the daemons an empty data directory for each pull, so that nothing has to be removed between pulls.
//
// ext4 without a journal avoids inodes that were freed in the last minute or more, and steps over each of them
// again for every new file (recently_deleted in fs/ext4/ialloc.c). After the removal of an image, that would
// cost the next pull more than its own work. So no pulled file is deleted until the benchmark ends.
type dataRoots struct{ dir string }

func newDataRoots(b *testing.B) dataRoots {
	dir, err := os.MkdirTemp("/var/lib", "pulls")
	require.NoError(b, err)
	b.Cleanup(func() { assert.NoError(b, removeRoots(dir)) })
	var filesystem unix.Statfs_t
	require.NoError(b, unix.Statfs(dir, &filesystem))
	require.NotEqualValues(b, unix.TMPFS_MAGIC, filesystem.Type, "the daemons' data must be on a disk")
	if filesystem.Type == unix.EXT4_SUPER_MAGIC {
		spreadChildren(b, dir)
	}
	return dataRoots{dir}
}

// removeRoots removes them side by side, since a whole run leaves two million empty files.
func removeRoots(dir string) error {
	roots, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	var group errgroup.Group
	group.SetLimit(diskWorkers)
	for _, root := range roots {
		group.Go(func() error { return os.RemoveAll(filepath.Join(dir, root.Name())) })
	}
	return errors.Join(group.Wait(), os.Remove(dir))
}

// spreadChildren does chattr +T. ext4 then puts each subdirectory in a little-used block group, and so most
// likely away from the inodes that an earlier run or another program has just freed.
func spreadChildren(b *testing.B, dir string) {
	const topDir = 0x20000 // FS_TOPDIR_FL
	file, err := os.Open(dir)
	require.NoError(b, err)
	defer file.Close()
	flags, err := unix.IoctlGetUint32(int(file.Fd()), unix.FS_IOC_GETFLAGS)
	require.NoError(b, err)
	require.NoError(b, unix.IoctlSetPointerInt(int(file.Fd()), unix.FS_IOC_SETFLAGS, int(flags|topDir)))
}

// fresh configures daemons that have no image. Once the turn has ended and they have left, it frees their space.
func (r dataRoots) fresh(b *testing.B) daemons {
	root, err := os.MkdirTemp(r.dir, "")
	require.NoError(b, err)
	b.Cleanup(func() { assert.NoError(b, truncateFiles(root)) })
	return daemons{
		containerd: testbed.DaemonConfig{Flags: []string{"--root", filepath.Join(root, "containerd")}},
		dockerd:    testbed.DaemonConfig{Flags: []string{"--data-root", filepath.Join(root, "docker")}},
	}
}

// truncateFiles frees blocks and cached pages, and keeps the inodes.
func truncateFiles(root string) error {
	var group errgroup.Group
	group.SetLimit(diskWorkers)
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			group.Go(func() error { return os.Truncate(path, 0) })
		}
		return err
	})
	return errors.Join(err, group.Wait())
}

// flush writes out all that is dirty, so that no pull pays for what came before it.
func (r dataRoots) flush(b *testing.B) {
	require.NoError(b, unpack.SyncFilesystemOf(r.dir))
}
