package containerd

import (
	"context"
	"os"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/v2/defaults"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/internal/host/cgroup"
	"github.com/criserver/criserver/internal/host/shim"
)

// Our death cancels a task's create, and the shim then kills the OCI runtime halfway. These free what
// that can leave. The daemon must have no task for the container.

// ReleasePod implements backend.Backend. Here a pod's key is its ID.
func (b *Backend) ReleasePod(ctx context.Context, key string) {
	b.shims.with(key, func(gate *shimGate) { clear(gate.tasks) })
	b.shimGroup(key).End(ctx)
}

func (b *Backend) shimGroup(podID string) shim.Group {
	return shim.Group{DaemonSocket: b.socket, Namespace: b.options.Namespace, Name: podID}
}

func removeCgroup(cgroupsPath, id string) {
	if strings.HasPrefix(cgroupsPath, "/") && filepath.Base(cgroupsPath) == id {
		cgroup.RemoveEmpty(cgroupsPath)
	}
}

// clearRuntimeState makes the OCI runtime forget the container, whose ID it would otherwise refuse.
func (b *Backend) clearRuntimeState(ctx context.Context, c *container, p *plan) {
	if _, err := os.Lstat(b.runtimeStateDir(c)); err == nil {
		b.undoCreate(ctx, c, p)
	}
}

// undoCreate ends and removes all that the OCI runtime has of a container, including a run of it that has outlived its shim.
func (b *Backend) undoCreate(ctx context.Context, c *container, p *plan) {
	if p.sandboxed {
		return
	}
	killRuntime(c.id)
	killStrays(ctx, c, p)
	removeCgroup(p.cgroupsPath, c.id)
	_ = os.RemoveAll(b.runtimeStateDir(c))
}

func (b *Backend) runtimeStateDir(c *container) string {
	return filepath.Join(defaults.DefaultStateDir, "runc", b.options.Namespace, c.id)
}

func killRuntime(id string) {
	if err := host.KillRuntime(id); err != nil {
		logrus.WithError(err).WithField("container", id).Warn("The OCI runtime was not killed")
	}
}

// killStrays ends what runs in a container without a task. It would run on beside kubelet's replacement.
func killStrays(ctx context.Context, c *container, p *plan) {
	if p.sandboxed {
		return
	}
	group, _ := cgroupPath(p.cgroupsPath)
	host.KillListed(ctx, c.id, func() []int {
		pids, _ := cgroup.At(group).Processes() // The cgroup is usually gone.
		return pids
	})
}
