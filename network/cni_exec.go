package network

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"
	"github.com/sirupsen/logrus"
)

const (
	maxPluginStdout = 4 << 20
	maxPluginStderr = 4 << 10
	// pipeDrain bounds the wait for pipes that a plugin's background child still holds.
	pipeDrain = time.Second
	busyPause = 100 * time.Millisecond
)

// pluginRunner kills a plugin's whole process group at the deadline. libcni's RawExec (pkg/invoke/raw_exec.go)
// kills only the plugin, and then waits for the delegates that still hold its pipes.
type pluginRunner struct{ version.PluginDecoder }

func (*pluginRunner) FindInPath(plugin string, dirs []string) (string, error) {
	return findPlugin(plugin, dirs)
}

func (*pluginRunner) ExecPlugin(ctx context.Context, path string, stdin []byte, environ []string) ([]byte, error) {
	for {
		stdout, err := runPlugin(ctx, path, stdin, environ)
		// An installer may still be writing the binary.
		if !errors.Is(err, syscall.ETXTBSY) {
			return stdout, err
		}
		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("%w: %w", err, context.Cause(ctx))
		case <-time.After(busyPause):
		}
	}
}

func runPlugin(ctx context.Context, path string, stdin []byte, environ []string) ([]byte, error) {
	outPipe, err := newOutputPipe(maxPluginStdout)
	if err != nil {
		return nil, err
	}
	errPipe, err := newOutputPipe(maxPluginStderr)
	if err != nil {
		outPipe.finish(time.Now())
		return nil, err
	}
	command := exec.CommandContext(ctx, path)
	command.Env = environ
	command.Stdin, command.Stdout, command.Stderr = bytes.NewReader(stdin), outPipe.writer, errPipe.writer
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	command.Cancel = func() error { return syscall.Kill(-command.Process.Pid, syscall.SIGKILL) }
	command.WaitDelay = pipeDrain

	// Pdeathsig fires when the parent's thread ends (https://go.dev/issue/27505). Hold this thread, or
	// nsthread.Run could take and discard it, which would kill the plugin.
	runtime.LockOSThread()
	err = command.Run()
	runtime.UnlockOSThread()
	deadline := time.Now().Add(pipeDrain)
	stdout, stderr := outPipe.finish(deadline), errPipe.finish(deadline)

	name := filepath.Base(path)
	// Go by the exit status. Run also returns an error if the deadline or WaitDelay passed after the plugin had succeeded.
	if command.ProcessState != nil && command.ProcessState.Success() {
		if len(stderr) > 0 {
			logrus.WithField("plugin", name).Debugf("CNI plugin said: %s", bytes.TrimSpace(stderr))
		}
		return stdout, nil
	}
	if ctx.Err() != nil {
		return nil, fmt.Errorf("%s was killed: %w", name, context.Cause(ctx))
	}
	if reported := new(types.Error); json.Unmarshal(stdout, reported) == nil && reported.Msg != "" {
		return nil, reported
	}
	said := bytes.TrimSpace(append(stderr, stdout[:min(len(stdout), maxPluginStderr)]...))
	if len(said) == 0 {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return nil, fmt.Errorf("%s: %w, saying %q", name, err, said)
}

// findPlugin, unlike invoke.FindInPath, skips a file that is not executable. It caches nothing:
// a stat costs far less than the exec that follows it.
func findPlugin(plugin string, dirs []string) (string, error) {
	if plugin == "" || strings.ContainsRune(plugin, '/') {
		return "", fmt.Errorf("CNI plugin type %q is not a file name", plugin)
	}
	hint := "install it, or set --cni-bin-dir"
	for _, dir := range dirs {
		path, err := filepath.Abs(filepath.Join(dir, plugin))
		if err != nil || dir == "" {
			continue
		}
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
			if info.Mode()&0o111 != 0 {
				return path, nil
			}
			hint = path + " is not executable"
		}
	}
	return "", fmt.Errorf("CNI plugin %q was not found in %s (%s)", plugin, strings.Join(dirs, ", "), hint)
}
