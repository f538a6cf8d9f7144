package containerd

import (
	"context"
	"os"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/v2/defaults"

	"github.com/criserver/criserver/internal/cgroup"
	"github.com/criserver/criserver/internal/lostshim"
	"github.com/criserver/criserver/internal/proctree"
)

// Our death cancels a task's create, and the shim then kills the OCI runtime halfway. These free what
// that can leave. The daemon must have no task for the container.

func (b *Backend) dismissShim(ctx context.Context, c *container, p *plan) {
	if !p.sandboxed {
		defer b.shims.enter(ctx, p.podID, shared)()
		b.shimGroup(p.podID).Dismiss(ctx, c.id)
	}
}

// ReleasePod implements backend.Backend. Here a pod's key is its ID.
func (b *Backend) ReleasePod(ctx context.Context, key string) { b.shimGroup(key).End(ctx) }

func (b *Backend) shimGroup(podID string) lostshim.Group {
	return lostshim.Group{DaemonSocket: b.socket, Namespace: b.options.Namespace, Name: podID}
}

func removeCgroup(cgroupsPath, id string) {
	if strings.HasPrefix(cgroupsPath, "/") && filepath.Base(cgroupsPath) == id {
		cgroup.RemoveEmpty(cgroupsPath)
	}
}

// clearRuntimeState makes the OCI runtime forget the container, whose ID it would otherwise refuse.
func (b *Backend) clearRuntimeState(ctx context.Context, c *container, p *plan) {
	dir := filepath.Join(defaults.DefaultStateDir, "runc", b.options.Namespace, c.id)
	if _, err := os.Lstat(dir); err != nil || p.sandboxed {
		return
	}
	killStrays(ctx, c, p)
	removeCgroup(p.cgroupsPath, c.id)
	_ = os.RemoveAll(dir)
}

// killStrays ends what runs in a container without a task. It would run on beside kubelet's replacement.
func killStrays(ctx context.Context, c *container, p *plan) {
	if p.sandboxed {
		return
	}
	group, _ := cgroupPath(p.cgroupsPath)
	proctree.KillListed(ctx, c.id, func() []int {
		pids, _ := cgroup.At(group).Processes() // The cgroup is usually gone.
		return pids
	})
}
