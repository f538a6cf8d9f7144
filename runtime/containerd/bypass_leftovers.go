package containerd

import (
	"cmp"
	"context"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/defaults"
)

// ReleasePod implements backend.Containers. Here a pod's key is its ID, which names its shim.
func (b *Backend) ReleasePod(ctx context.Context, key string) {
	b.shims.with(key, func(gate *shimGate) { clear(gate.tasks) })
	b.api.Shim(key).End(ctx)
}

// clearLostTask frees what a create can leave if our death cancels it: the shim then kills the OCI
// runtime halfway, and the daemon keeps no task. The daemon must have none for the container.
func (b *Backend) clearLostTask(ctx context.Context, c *container, s *settings) {
	if !s.sandboxed {
		s.onHost.KillProcesses(ctx)
		b.api.Shim(s.podID).Dismiss(ctx, c.id, func() bool { return b.shims.alone(s.podID, c.id) })
	}
	s.onHost.RemoveCgroup()
}

// clearLeftovers frees what has outlived a container's task: the OCI runtime's state, or a cgroup of which
// the runtime had no state. The shim takes such a deletion for done (delete in containerd's
// cmd/containerd-shim-runc-v2/process/init.go).
func (b *Backend) clearLeftovers(ctx context.Context, c *container, s *settings) {
	if _, err := os.Lstat(b.runtimeStateDir(c, s)); err == nil {
		b.undoCreate(ctx, c, s)
	}
	s.killProcesses(ctx)
	s.onHost.RemoveCgroup()
}

// undoCreate removes all that the OCI runtime has of a container, including a run of it that has outlived
// its shim. The runtime would otherwise refuse the container's ID from then on.
func (b *Backend) undoCreate(ctx context.Context, c *container, s *settings) {
	if s.sandboxed {
		return
	}
	s.onHost.AbortStart(ctx)
	s.onHost.RemoveCgroup()
	_ = os.RemoveAll(b.runtimeStateDir(c, s))
}

// runtimeStateDir is below the root that the shim gives the OCI runtime (RuncRoot in containerd's
// cmd/containerd-shim-runc-v2/process/utils.go).
func (b *Backend) runtimeStateDir(c *container, s *settings) string {
	return filepath.Join(cmp.Or(s.runcRoot, filepath.Join(defaults.DefaultStateDir, "runc")), b.options.Namespace, c.id)
}
