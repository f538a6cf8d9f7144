package diskusage

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func finish(t *testing.T, walk *Walk) Usage {
	defer walk.Close()
	for more := true; more; {
		var err error
		more, err = walk.Step()
		require.NoError(t, err)
	}
	return walk.Usage()
}

func measure(t *testing.T, root string) Usage {
	walk, err := Start(root)
	require.NoError(t, err)
	return finish(t, walk)
}

// du measures with coreutils, which has the same rules.
func du(t *testing.T, root string) (usage Usage) {
	for flag, figure := range map[string]*uint64{"-B1": &usage.Bytes, "--inodes": &usage.Inodes} {
		out, err := exec.CommandContext(t.Context(), "du", "-s", flag, root).Output()
		require.NoError(t, err)
		_, err = fmt.Sscan(string(out), figure)
		require.NoError(t, err)
	}
	return usage
}

func write(t *testing.T, path string, size int) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, make([]byte, size), 0o600))
}

func TestAgreesWithDu(t *testing.T) {
	root, outside := t.TempDir(), t.TempDir()
	write(t, outside+"/big", 4<<20)
	write(t, root+"/linked", 1<<20)
	write(t, root+"/sparse", 0)
	require.NoError(t, os.Truncate(root+"/sparse", 1<<30))
	require.NoError(t, os.Symlink(outside, root+"/to-dir"))
	require.NoError(t, os.Symlink(outside+"/big", root+"/to-file"))
	require.NoError(t, os.Symlink(".", root+"/loop"))
	require.NoError(t, unix.Mkfifo(root+"/fifo", 0o600))
	// These are too many for one listing, and so deep that their parent is closed and reopened.
	for n := range 100 {
		dir := fmt.Sprintf("%s/wide/%0100d/%s", root, n, strings.Repeat("d/", openDepth+1))
		write(t, dir+"file", 1)
		require.NoError(t, os.Link(root+"/linked", dir+"link"))
	}
	assert.Equal(t, du(t, root), measure(t, root))
}

func openDescriptors(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(entries)
}

func TestTreeDeeperThanAnyPath(t *testing.T) {
	const depth = 600
	root, name := t.TempDir(), strings.Repeat("d", 50)
	fd, err := unix.Open(root, openFlags, 0)
	for range depth {
		require.NoError(t, err)
		require.NoError(t, unix.Mkdirat(fd, name, 0o700))
		parent := fd
		fd, err = unix.Openat(parent, name, openFlags, 0)
		require.NoError(t, unix.Close(parent))
	}
	require.NoError(t, unix.Close(fd))

	before := openDescriptors(t)
	walk, err := Start(root)
	require.NoError(t, err)
	for more := true; more; {
		more, err = walk.Step()
		require.NoError(t, err)
		require.LessOrEqual(t, openDescriptors(t), before+openDepth+2)
	}
	assert.EqualValues(t, depth+1, walk.Usage().Inodes)
	assert.Equal(t, before, openDescriptors(t))
}

func startAtDepth(t *testing.T, root string, depth int) *Walk {
	walk, err := Start(root)
	require.NoError(t, err)
	for len(walk.stack) <= depth {
		_, err = walk.Step()
		require.NoError(t, err)
	}
	return walk
}

func TestTreeChangesDuringTheWalk(t *testing.T) {
	deep := strings.Repeat("/d", 10)
	t.Run("deleted", func(t *testing.T) {
		root := t.TempDir()
		write(t, root+deep+"/file", 1)
		walk := startAtDepth(t, root, 10)
		require.NoError(t, os.RemoveAll(root))
		assert.EqualValues(t, 11, finish(t, walk).Inodes)
	})
	t.Run("moved out", func(t *testing.T) {
		root, outside := t.TempDir(), t.TempDir()
		write(t, root+deep+"/file", 1)
		write(t, outside+"/big", 4<<20)
		walk := startAtDepth(t, root, 10)
		require.NoError(t, os.Rename(root+"/d/d/d", outside+"/d"))
		assert.EqualValues(t, 12, finish(t, walk).Inodes)
	})
}

// rerunInOwnNamespaces runs the test again in a child, in whose user and mount namespaces it may mount without root.
// It returns false in that child.
func rerunInOwnNamespaces(t *testing.T) bool {
	const marker = "CRISERVER_DISKUSAGE_TEST_ISOLATED"
	if os.Getenv(marker) != "" {
		return false
	}
	child := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.v", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), marker+"=1")
	child.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
	if os.Geteuid() != 0 {
		child.SysProcAttr.Cloneflags = unix.CLONE_NEWUSER
		child.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		child.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	out, err := child.CombinedOutput()
	require.NoError(t, err, "this test needs root or unprivileged user namespaces\n%s", out)
	require.Contains(t, string(out), "--- PASS: "+t.Name())
	return true
}

func TestMountsAreNotEntered(t *testing.T) {
	if rerunInOwnNamespaces(t) {
		return
	}
	root, outside := t.TempDir(), t.TempDir()
	write(t, outside+"/big", 4<<20)
	write(t, root+"/file", 0)
	require.NoError(t, os.Mkdir(root+"/bind", 0o700))
	require.NoError(t, os.Mkdir(root+"/tmpfs", 0o700))

	mount := func(source, target, kind string, flags uintptr) {
		require.NoError(t, unix.Mount(source, target, kind, flags, ""))
		t.Cleanup(func() { require.NoError(t, unix.Unmount(target, unix.MNT_DETACH)) })
	}
	mount(outside, root+"/bind", "", unix.MS_BIND)
	mount(outside+"/big", root+"/file", "", unix.MS_BIND)
	mount("tmpfs", root+"/tmpfs", "tmpfs", 0)
	write(t, root+"/tmpfs/dir/big", 4<<20)
	assert.EqualValues(t, 1, measure(t, root).Inodes)

	filesystem, err := FilesystemOf(root + "/tmpfs/dir")
	require.NoError(t, err)
	assert.Equal(t, root+"/tmpfs", filesystem.Mountpoint)
	capacity, err := filesystem.Capacity()
	require.NoError(t, err)
	assert.Equal(t, capacity.Inodes-3, capacity.FreeInodes)
}

func TestMissingRoot(t *testing.T) {
	_, err := Start(t.TempDir() + "/absent")
	require.ErrorIs(t, err, fs.ErrNotExist)
}
