package nri

import (
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/errclass"
)

// replace does what the NRI library does at its start.
func replace(t *testing.T, path string) *net.UnixListener {
	_ = os.Remove(path)
	other, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	require.NoError(t, err)
	other.SetUnlinkOnClose(false)
	t.Cleanup(func() { _ = other.Close() })
	return other
}

func TestTheSocketIsTakenOnlyWhileItIsFree(t *testing.T) {
	dir := t.TempDir()
	s := &socket{path: filepath.Join(dir, "nri.sock")}
	other := replace(t, s.path)
	require.ErrorIs(t, s.claim(), errclass.WrongState)

	require.NoError(t, other.Close())
	require.NoError(t, s.claim(), "its file is left, with no listener")
	assert.True(t, s.holds())

	require.NoError(t, os.RemoveAll(dir))
	require.NoError(t, s.claim())
	assert.True(t, s.holds())

	replace(t, s.path)
	require.ErrorContains(t, s.claim(), "another server listens")
}

func TestClosingRemovesOnlyOurOwnSocket(t *testing.T) {
	for _, replaced := range []bool{false, true} {
		s := &socket{path: filepath.Join(t.TempDir(), "nri.sock")}
		require.NoError(t, s.claim())
		if replaced {
			replace(t, s.path)
		}
		s.close()
		_, err := os.Lstat(s.path)
		assert.Equal(t, replaced, err == nil)
	}
}

func TestAFileThatIsNoSocketStays(t *testing.T) {
	s := &socket{path: filepath.Join(t.TempDir(), "nri.sock")}
	require.NoError(t, os.WriteFile(s.path, nil, 0o600))
	require.ErrorContains(t, s.claim(), "is not a socket")
	assert.FileExists(t, s.path)
}
