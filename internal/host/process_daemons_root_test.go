//go:build root

package host

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheNodesShimsAreThoseInItsPIDNamespace(t *testing.T) {
	program := filepath.Join(t.TempDir(), "containerd-shim-runc-v2")
	require.NoError(t, os.Symlink("/bin/sh", program))
	shim := func(namespace string, flags uintptr) int {
		command := exec.CommandContext(t.Context(), program, "-c", "echo; read line", "-namespace", namespace)
		command.SysProcAttr = &syscall.SysProcAttr{Cloneflags: flags}
		_, err := command.StdinPipe()
		require.NoError(t, err)
		stdout, err := command.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, command.Start())
		t.Cleanup(func() { _ = command.Wait() })
		_, err = stdout.Read(make([]byte, 1))
		require.NoError(t, err)
		return command.Process.Pid
	}
	plain, ofASnap := shim("wanted", 0), shim("wanted", syscall.CLONE_NEWNS)
	shim("other", 0)
	shim("wanted", syscall.CLONE_NEWNS|syscall.CLONE_NEWPID)

	processes, err := listProcesses()
	require.NoError(t, err)
	assert.Equal(t, map[int]bool{plain: true, ofASnap: true}, shimsAmong(processes, "wanted"))
}
