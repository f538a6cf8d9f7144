package contract

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

func TestSocketAndStateAreForRootOnly(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	defer syscall.Umask(syscall.Umask(0))
	root := filepath.Join(t.TempDir(), "state")
	require.NoError(t, os.Mkdir(root, 0o777))
	server := n.LaunchServer("--root-directory=" + root)

	assert.Equal(t, "600 0 socket", n.MustRun("stat", "--format=%a %u %F", server.Socket))
	assert.Equal(t, "700 0", n.MustRun("stat", "--format=%a %u", filepath.Dir(server.Socket)))
	assert.Equal(t, "700 0", n.MustRun("stat", "--format=%a %u", root))
}

func TestStaleSocketIsReplaced(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	server := n.NewServer("--allow-other-cri-pods")
	server.Kill()
	require.FileExists(t, server.Socket)
	server.Start()
	server.WaitReady()

	server.Stop()
	assert.NoFileExists(t, server.Socket, "a clean stop removes the socket")
}

func TestSecondServerIsRefused(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	container := n.RunPod().Start()
	alias := filepath.Join(t.TempDir(), "alias")
	require.NoError(t, os.Symlink(n.Server.Root, alias))

	for flag, want := range map[string]string{
		"--container-runtime-endpoint=unix://" + n.Socket: "socket " + n.Socket + " is in use",
		"--root-directory=" + n.Server.Root:               n.Server.Root + ": it is in use",
		"--root-directory=" + alias:                       n.Server.Root + ": it is in use",
	} {
		result := n.RunServer(flag)
		assert.Equal(t, 1, result.ExitCode, flag)
		assert.Contains(t, result.Stderr, want, flag)
	}
	assert.Contains(t, n.Crictl("ps", "--quiet"), container.ID, "the first server still has its socket and its pods")
}

func TestSocketPathOfAnotherIsLeftAlone(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	dir := t.TempDir()

	file := filepath.Join(dir, "file")
	require.NoError(t, os.WriteFile(file, []byte("kept"), 0o600))
	assert.Contains(t, n.RunServer("--container-runtime-endpoint=unix://"+file).Stderr, "is not a socket")
	assert.Equal(t, "kept", n.MustRun("cat", file))

	live := listenUnix(t, filepath.Join(dir, "live"))
	assert.Contains(t, n.RunServer("--container-runtime-endpoint=unix://"+live.Addr().String()).Stderr, "is in use by another server")
	assert.FileExists(t, live.Addr().String())

	// As when the old server's socket unit is started again before criserver is stopped.
	server := n.LaunchServer()
	require.NoError(t, os.Remove(server.Socket))
	listenUnix(t, server.Socket)
	server.Stop()
	assert.FileExists(t, server.Socket)
	require.NoError(t, os.Remove(server.Socket))
}

func TestSocketActivation(t *testing.T) {
	testbed.SameOnEveryStack(t)
	for name, c := range map[string]struct{ endpoint, alsoServes string }{
		"fd scheme":            {endpoint: "fd://"},
		"the same socket":      {endpoint: "unix:///var/run/activated/passed.sock"},
		"a socket of ours too": {endpoint: "unix:///run/activated/own.sock", alsoServes: "/run/activated/own.sock"},
	} {
		t.Run(name, func(t *testing.T) {
			n := testbed.Use(t)
			const dir = "/run/activated"
			require.NoError(t, os.MkdirAll(dir, 0o700))
			t.Cleanup(func() { assert.NoError(t, os.RemoveAll(dir)) })
			passed := listenUnix(t, dir+"/passed.sock")
			file, err := passed.File()
			require.NoError(t, err)
			defer file.Close()
			notices, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: dir + "/notify"})
			require.NoError(t, err)
			defer notices.Close()
			nextNotice := func() string {
				require.NoError(t, notices.SetReadDeadline(time.Now().Add(testbed.Patience)))
				notice := make([]byte, 64)
				size, err := notices.Read(notice)
				require.NoError(t, err)
				return string(notice[:size])
			}

			server := exec.CommandContext(t.Context(), "sh", "-c", `LISTEN_PID=$$ exec criserver "$@"`, "sh",
				"--backend="+testbed.Backend(), "--container-runtime-endpoint", c.endpoint, "--allow-other-cri-pods",
				"--root-directory="+t.TempDir(), "--run-directory="+dir, "--cni-cache-dir="+t.TempDir())
			server.Env = append(os.Environ(), "LISTEN_FDS=1", "NOTIFY_SOCKET="+dir+"/notify")
			server.ExtraFiles, server.Stderr = []*os.File{file}, t.Output()
			require.NoError(t, server.Start())

			assert.Equal(t, "READY=1", nextNotice())
			n.Connect(dir + "/passed.sock").WaitReady()
			if c.alsoServes != "" {
				n.Connect(c.alsoServes).WaitReady()
			}

			require.NoError(t, server.Process.Signal(syscall.SIGHUP))
			require.NoError(t, server.Process.Signal(syscall.SIGTERM))
			assert.Equal(t, "STOPPING=1", nextNotice())
			require.NoError(t, server.Wait())
			assert.FileExists(t, dir+"/passed.sock", "the socket is systemd's to keep")
		})
	}
}

func TestFDSchemeNeedsASocket(t *testing.T) {
	testbed.SameOnEveryStack(t)
	result := testbed.Use(t).RunServer("--container-runtime-endpoint=fd://")
	assert.Equal(t, 1, result.ExitCode)
	assert.Contains(t, result.Stderr, "systemd passed no socket")
}

func listenUnix(t *testing.T, path string) *net.UnixListener {
	t.Helper()
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, listener.Close()) })
	return listener
}
