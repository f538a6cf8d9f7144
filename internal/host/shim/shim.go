// Package shim ends a shim that containerd has forgotten, as it can when a task's create is
// cancelled by the death of its client.
package shim

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	shimapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/ttrpc"
	"github.com/prometheus/procfs"
	"github.com/sirupsen/logrus"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/criserver/criserver/internal/host"
)

const (
	// answerPatience keeps a shim that is stuck on another task from holding up this one's removal.
	answerPatience = 3 * time.Second
	// leavePatience is how long a shim with no task gets to leave by itself.
	leavePatience = time.Second
	killRounds    = 5
)

var errSilent = errors.New("the shim does not answer")

// Group is the tasks that share one shim.
type Group struct {
	DaemonSocket, Namespace string
	// Name is the tasks' group annotation, or else the ID of the only one.
	Name string
}

// sockets are named after the daemon's own spelling of its address.
func (g Group) sockets() []string {
	var sockets []string
	for _, address := range slices.Compact([]string{g.DaemonSocket, defaults.DefaultAddress}) {
		name := sha256.Sum256([]byte(filepath.Join(address, g.Namespace, g.Name)))
		sockets = append(sockets, fmt.Sprintf("%s/s/%x", defaults.DefaultStateDir, name))
	}
	return sockets
}

// Dismiss deletes a task that the daemon does not have from its shim, and asks that to leave. A shim
// that still serves another task stays. alone says whether the daemon has no other task in the group.
func (g Group) Dismiss(ctx context.Context, id string, alone func() bool) {
	ctx, cancel := context.WithTimeoutCause(namespaces.WithNamespace(ctx, g.Namespace), answerPatience, errSilent)
	defer cancel()
	for _, socket := range g.sockets() {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
		if err != nil {
			continue
		}
		client := ttrpc.NewClient(conn)
		// Refusals are usual: a shim serves one version, and seldom has the task.
		for _, service := range []string{"containerd.task.v2.Task", "containerd.task.v3.Task"} {
			_ = client.Call(ctx, service, "Delete", &shimapi.DeleteRequest{ID: id}, &shimapi.DeleteResponse{})
			// A slow shim would act on this later, perhaps in the middle of another task's create.
			if ctx.Err() == nil {
				_ = client.Call(ctx, service, "Shutdown", &shimapi.ShutdownRequest{ID: id}, &emptypb.Empty{})
			}
		}
		_ = client.Close()
	}
	// One whose bundle was deleted as it started waits for its log for ever. It holds the group's socket, so
	// each later task of the group would wait for it. Silence alone proves nothing: a shim that is merely slow
	// may hold the exit of another task.
	if errors.Is(context.Cause(ctx), errSilent) && alone() {
		g.kill(func(_ int, args []string) bool { return hasFlag(args, "-id", id) })
	}
}

// Listening reports whether the group has a shim that a new task would join.
func (g Group) Listening(ctx context.Context) bool {
	return slices.ContainsFunc(g.sockets(), func(socket string) bool { return listening(ctx, socket) })
}

func listening(ctx context.Context, socket string) bool {
	conn, err := new(net.Dialer).DialContext(context.WithoutCancel(ctx), "unix", socket)
	if err == nil {
		_ = conn.Close()
	}
	return err == nil || errors.Is(err, syscall.EAGAIN) // The backlog of a hung shim is full.
}

// End kills the shim if it outlives the last container of its group. A shim stays while it knows of a
// task, and cannot delete one whose bundle the daemon has removed. One that has lost its socket to a
// twin is never asked to leave: on a busy node containerd starts a twin when connecting to the first
// takes over 100 ms (CanConnect in its pkg/shim/util_unix.go).
func (g Group) End(ctx context.Context) {
	for _, socket := range g.sockets() {
		if !staysOpen(ctx, socket) || g.killListener(ctx, socket) {
			_ = os.Remove(socket)
		}
	}
}

// killListener tries more than once: a shim can be slow to die, or have a runc as its child for a moment.
func (g Group) killListener(ctx context.Context, socket string) (ended bool) {
	log := logrus.WithField("group", g.Name)
	for range killRounds {
		g.kill(holds(socket))
		if !staysOpen(ctx, socket) {
			log.Info("Ended a shim that had outlived its containers")
			return true
		}
	}
	log.Warn("A shim has outlived its containers, and is left because something still runs under it")
	return false
}

// staysOpen reports whether something holds the socket for longer than a shim takes to leave.
func staysOpen(ctx context.Context, socket string) bool {
	deadline := time.Now().Add(leavePatience)
	for pause := time.Millisecond; ; pause = min(2*pause, 20*time.Millisecond) {
		if !listening(ctx, socket) && len(boundTo(socket)) == 0 {
			return false
		}
		if time.Now().After(deadline) {
			return true
		}
		time.Sleep(pause)
	}
}

// boundTo names, as links in /proc/PID/fd do, the sockets that were bound to a path, even if that has been unlinked.
func boundTo(socket string) map[string]bool {
	targets := map[string]bool{}
	if table, err := procfs.NewDefaultFS(); err == nil {
		if sockets, err := table.NetUNIX(); err == nil {
			for _, row := range sockets.Rows {
				if row.Path == socket {
					targets[fmt.Sprintf("socket:[%d]", row.Inode)] = true
				}
			}
		}
	}
	return targets
}

// holds chooses the processes that have a socket open. The kernel would name its peer as the process
// that made it, which has long exited.
func holds(socket string) func(pid int, _ []string) bool {
	targets := boundTo(socket)
	return func(pid int, _ []string) bool {
		process, err := procfs.NewProc(pid)
		if err != nil {
			return false
		}
		open, _ := process.FileDescriptorTargets()
		return slices.ContainsFunc(open, func(target string) bool { return targets[target] })
	}
}

func (g Group) kill(chosen func(pid int, args []string) bool) {
	err := host.KillChildless(func(pid int, args []string) bool {
		return strings.HasPrefix(filepath.Base(args[0]), "containerd-shim") && hasFlag(args, "-namespace", g.Namespace) && chosen(pid, args)
	})
	if err != nil {
		logrus.WithError(err).WithField("group", g.Name).Warn("A shim that containerd has lost was not killed")
	}
}

func hasFlag(args []string, name, value string) bool {
	i := slices.Index(args, name)
	return i >= 0 && i+1 < len(args) && args[i+1] == value
}
