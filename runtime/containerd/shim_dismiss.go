package containerd

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net"
	"path/filepath"
	"time"

	shimapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/ttrpc"
	"google.golang.org/protobuf/types/known/emptypb"
)

// dismissLimit keeps a shim that is stuck on another task from holding up this one's removal.
const dismissLimit = 3 * time.Second

// dismissShim ends a pod's shim that the daemon has forgotten, as it can when a task's create is
// cancelled by our death. The daemon must have no task for the container. A shim that still serves
// another task ignores the request.
func (b *Backend) dismissShim(ctx context.Context, c *container, p *plan) {
	if p.sandboxed {
		return
	}
	ctx, cancel := context.WithTimeout(b.scope(ctx), dismissLimit)
	defer cancel()
	// The socket is named after the daemon's own spelling of its address.
	for address := range map[string]bool{b.socket: true, defaults.DefaultAddress: true} {
		name := sha256.Sum256([]byte(filepath.Join(address, b.options.Namespace, p.podID)))
		conn, err := new(net.Dialer).DialContext(ctx, "unix", fmt.Sprintf("%s/s/%x", defaults.DefaultStateDir, name))
		if err != nil {
			continue
		}
		leave := b.shims.enter(ctx, p.podID, shared)
		client := ttrpc.NewClient(conn)
		// Refusals are usual: a shim serves one version, and seldom has the task.
		for _, service := range []string{"containerd.task.v2.Task", "containerd.task.v3.Task"} {
			_ = client.Call(ctx, service, "Delete", &shimapi.DeleteRequest{ID: c.id}, &shimapi.DeleteResponse{})
			_ = client.Call(ctx, service, "Shutdown", &shimapi.ShutdownRequest{ID: c.id}, &emptypb.Empty{})
		}
		_ = client.Close()
		leave()
	}
}
