package check

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/config"
	"github.com/criserver/criserver/internal/nri"
	"github.com/criserver/criserver/internal/socket"
)

// criPlugin looks for containerd's own CRI plugin. Only that starts containerd's NRI, though NRI is a
// plugin of its own (Run, in containerd's internal/cri/server/service.go).
func (r *Report) criPlugin(node Node, facts *backend.Facts) {
	const check = "cri-plugin"
	onContainerd := node.Config.Backend == config.Containerd
	if !facts.PluginOn {
		if onContainerd {
			r.ok(check, "containerd's own CRI plugin is off")
		}
		return
	}
	for _, hazard := range backend.PluginHazards(onContainerd, node.Config.NRISocket != "") {
		r.add(check, Warning, backend.PluginFix, "%s", hazard)
	}
}

func (r *Report) nriSocket(ctx context.Context, node Node) {
	const check = "nri-socket"
	path := node.Config.NRISocket
	if path == "" {
		return
	}
	if file, err := os.Lstat(filepath.Join(node.Root, path)); err == nil && file.Mode().Type() != fs.ModeSocket {
		r.add(check, Warning, "Remove it, or choose another nri-socket.", "%s exists and is not a socket, so NRI plugins cannot connect", path)
		return
	}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	pid, err := socket.ListenerPID(ctx, filepath.Join(node.Root, path))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ECONNREFUSED) {
		r.ok(check, "%s is free", path)
		return
	} else if err != nil {
		r.add(check, Warning, "Run this as root.", "it cannot be told who listens on %s: %v", path, err)
		return
	}
	// A name that cannot be read is that of no process of ours.
	listener, _ := node.read(fmt.Sprintf("/proc/%d/comm", pid))
	if own, err := node.read("/proc/self/comm"); err == nil && listener == own {
		r.ok(check, "criserver listens on %s", path)
		return
	}
	r.add(check, Warning, nri.TakenFix, "process %d (%s) listens on %s, so NRI plugins cannot connect to criserver, and new containers run without their adjustments",
		pid, strings.TrimSpace(listener), path)
}
