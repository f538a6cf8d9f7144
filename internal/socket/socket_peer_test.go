package socket

import (
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestListenerPID(t *testing.T) {
	path := filepath.Join(t.TempDir(), "s")
	_, err := ListenerPID(t.Context(), path)
	assert.ErrorIs(t, err, fs.ErrNotExist)

	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	require.NoError(t, err)
	pid, err := ListenerPID(t.Context(), path)
	assert.NoError(t, err)
	assert.Equal(t, os.Getpid(), pid)

	listener.SetUnlinkOnClose(false)
	require.NoError(t, listener.Close())
	_, err = ListenerPID(t.Context(), path)
	assert.ErrorIs(t, err, unix.ECONNREFUSED)
}
