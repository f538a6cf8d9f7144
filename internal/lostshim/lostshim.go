// Package lostshim ends a shim that containerd has forgotten, as it can when a task's create is
// cancelled by the death of its client.
package lostshim

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"time"

	shimapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/ttrpc"
	"github.com/sirupsen/logrus"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/criserver/criserver/internal/proctree"
)

// patience keeps a shim that is stuck on another task from holding up this one's removal.
const patience = 3 * time.Second

var errSilent = errors.New("the shim does not answer")

// Task is one that the daemon does not have.
type Task struct {
	DaemonSocket, Namespace string
	// Group names the shim: it is the task's group annotation, or else its ID.
	Group, ID string
}

// Dismiss deletes the task from its shim, and asks that to leave. A shim that still serves another task stays.
func Dismiss(ctx context.Context, task Task) {
	ctx, cancel := context.WithTimeoutCause(namespaces.WithNamespace(ctx, task.Namespace), patience, errSilent)
	defer cancel()
	// The socket is named after the daemon's own spelling of its address.
	for address := range map[string]bool{task.DaemonSocket: true, defaults.DefaultAddress: true} {
		name := sha256.Sum256([]byte(filepath.Join(address, task.Namespace, task.Group)))
		conn, err := new(net.Dialer).DialContext(ctx, "unix", fmt.Sprintf("%s/s/%x", defaults.DefaultStateDir, name))
		if err != nil {
			continue
		}
		client := ttrpc.NewClient(conn)
		// Refusals are usual: a shim serves one version, and seldom has the task.
		for _, service := range []string{"containerd.task.v2.Task", "containerd.task.v3.Task"} {
			_ = client.Call(ctx, service, "Delete", &shimapi.DeleteRequest{ID: task.ID}, &shimapi.DeleteResponse{})
			_ = client.Call(ctx, service, "Shutdown", &shimapi.ShutdownRequest{ID: task.ID}, &emptypb.Empty{})
		}
		_ = client.Close()
	}
	// One whose bundle was deleted as it started waits for its log for ever. It holds the group's socket, so
	// each later task of the group would wait for it.
	if errors.Is(context.Cause(ctx), errSilent) {
		if err := proctree.KillChildless(task.launched); err != nil {
			logrus.WithError(err).WithField("container", task.ID).Warn("A shim that does not answer was not killed")
		}
	}
}

// launched reports whether these are the arguments of a shim that was started for the task.
func (t Task) launched(args []string) bool {
	flag := func(name, value string) bool {
		i := slices.Index(args, name)
		return i >= 0 && i+1 < len(args) && args[i+1] == value
	}
	return strings.HasPrefix(filepath.Base(args[0]), "containerd-shim") && flag("-namespace", t.Namespace) && flag("-id", t.ID)
}
