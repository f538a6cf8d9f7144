// Package shim keeps containerd from replacing a shim that is slow, and ends one that it has lost track of.
//
// It loses one when containerd or its client dies during a task's create
// (https://github.com/containerd/containerd/issues/6860), or when a task's deletion is cancelled after
// the shim has carried it out (https://github.com/containerd/containerd/issues/11392). containerd's
// API then has no name for the shim, so this package finds it by its socket.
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
	"github.com/criserver/criserver/internal/host/poll"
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

// sockets are where the group's shim may listen. The name is a hash that includes the daemon's address
// as the daemon spells it (SocketAddress in containerd's pkg/shim/util_unix.go), so the default is tried too.
func (g Group) sockets() []string {
	var sockets []string
	for _, address := range slices.Compact([]string{g.DaemonSocket, defaults.DefaultAddress}) {
		name := sha256.Sum256([]byte(filepath.Join(address, g.Namespace, g.Name)))
		sockets = append(sockets, fmt.Sprintf("%s/s/%x", defaults.DefaultStateDir, name))
	}
	return sockets
}

// Dismiss has the shim delete a task that the daemon no longer has, and asks it to exit. A shim that
// still serves another task stays. alone says whether the daemon has no other task in the group.
func (g Group) Dismiss(ctx context.Context, id string, alone func() bool) {
	ctx, cancel := context.WithTimeoutCause(namespaces.WithNamespace(ctx, g.Namespace), answerPatience, errSilent)
	defer cancel()
	for _, socket := range g.sockets() {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
		if err != nil {
			continue
		}
		client := ttrpc.NewClient(conn)
		// Errors are usual here: a shim serves only one version of the API, and seldom has the task.
		for _, service := range []string{"containerd.task.v2.Task", "containerd.task.v3.Task"} {
			_ = client.Call(ctx, service, "Delete", &shimapi.DeleteRequest{ID: id}, &shimapi.DeleteResponse{})
			// A slow shim would act on this later, perhaps in the middle of another task's create.
			if ctx.Err() == nil {
				_ = client.Call(ctx, service, "Shutdown", &shimapi.ShutdownRequest{ID: id}, &emptypb.Empty{})
			}
		}
		_ = client.Close()
	}
	// A shim whose bundle was deleted as it started waits for ever to open its log. It holds the group's socket,
	// so each later task of the group would hang too. A silent shim is killed only if the group has no other
	// task, because one that is merely slow may hold that task's exit status.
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

// End kills the shim if it outlives the last container of its group. That can happen in two ways:
//   - A shim stays while it has a task, and cannot delete a task whose bundle the daemon has removed.
//   - A second shim has taken over a socket that was not guarded, and nobody asks the first to exit.
func (g Group) End(ctx context.Context) {
	for _, socket := range g.sockets() {
		unmount(socket) // A crash can leave it guarded.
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

// staysOpen reports whether something holds the socket for longer than a shim takes to exit. It waits
// even if ctx has ended, because its caller would kill the shim otherwise.
func staysOpen(ctx context.Context, socket string) bool {
	pace := poll.Pace{First: time.Millisecond, Longest: 20 * time.Millisecond}
	return !pace.For(context.WithoutCancel(ctx), leavePatience, func() bool { return !listening(ctx, socket) && len(boundTo(socket)) == 0 })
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
		return len(args) > 0 && strings.HasPrefix(filepath.Base(args[0]), "containerd-shim") && hasFlag(args, "-namespace", g.Namespace) && chosen(pid, args)
	})
	if err != nil {
		logrus.WithError(err).WithField("group", g.Name).Warn("A shim that containerd has lost was not killed")
	}
}

func hasFlag(args []string, name, value string) bool {
	i := slices.Index(args, name)
	return i >= 0 && i+1 < len(args) && args[i+1] == value
}
