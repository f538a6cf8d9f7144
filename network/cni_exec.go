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
	pipeDrain   = time.Second
	busyRetries = 50
	busyPause   = 100 * time.Millisecond
)

// pluginRunner differs from libcni's in that no plugin, nor its delegates, outlives its deadline.
type pluginRunner struct{ version.PluginDecoder }

func (*pluginRunner) FindInPath(plugin string, dirs []string) (string, error) {
	return findPlugin(plugin, dirs)
}

func (*pluginRunner) ExecPlugin(ctx context.Context, path string, stdin []byte, environ []string) ([]byte, error) {
	for attempt := 0; ; attempt++ {
		stdout, err := runPlugin(ctx, path, stdin, environ)
		// An installer may still be writing the binary.
		if !errors.Is(err, syscall.ETXTBSY) || attempt == busyRetries {
			return stdout, err
		}
		time.Sleep(busyPause)
	}
}

func runPlugin(ctx context.Context, path string, stdin []byte, environ []string) ([]byte, error) {
	stdout, stderr := &headBuffer{limit: maxPluginStdout}, &headBuffer{limit: maxPluginStderr}
	command := exec.CommandContext(ctx, path)
	command.Env = environ
	command.Stdin, command.Stdout, command.Stderr = bytes.NewReader(stdin), stdout, stderr
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	command.Cancel = func() error { return syscall.Kill(-command.Process.Pid, syscall.SIGKILL) }
	command.WaitDelay = pipeDrain

	// Pdeathsig follows the parent thread, which onSpareThread could otherwise take and discard.
	runtime.LockOSThread()
	err := command.Run()
	runtime.UnlockOSThread()

	name := filepath.Base(path)
	if err == nil || errors.Is(err, exec.ErrWaitDelay) {
		if len(stderr.kept) > 0 {
			logrus.WithField("plugin", name).Debugf("CNI plugin said: %s", bytes.TrimSpace(stderr.kept))
		}
		return stdout.kept, nil
	}
	if ctx.Err() != nil {
		return nil, fmt.Errorf("%s was killed: %w", name, context.Cause(ctx))
	}
	if reported := new(types.Error); json.Unmarshal(stdout.kept, reported) == nil && reported.Msg != "" {
		return nil, reported
	}
	said := bytes.TrimSpace(append(stderr.kept, stdout.kept[:min(len(stdout.kept), maxPluginStderr)]...))
	if len(said) == 0 {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return nil, fmt.Errorf("%s: %w, saying %q", name, err, said)
}

// findPlugin looks afresh each time: a stat costs far less than the exec that follows it.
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

// headBuffer keeps the start of what is written to it.
type headBuffer struct {
	kept  []byte
	limit int
}

func (b *headBuffer) Write(data []byte) (int, error) {
	b.kept = append(b.kept, data[:min(len(data), b.limit-len(b.kept))]...)
	return len(data), nil
}
