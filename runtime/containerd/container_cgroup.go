package containerd

import (
	"context"
	"path"
	"strings"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/cgroup"
)

// Cgroup implements backend.Containers.
func (b *Backend) Cgroup(ctx context.Context, ref backend.Ref) (backend.Cgroup, error) {
	_, c, p, err := b.open(ctx, ref)
	if err != nil || p.sandboxed {
		return backend.Cgroup{}, err
	}
	var group backend.Cgroup
	group.Path, group.Scope = cgroupPath(p.cgroupsPath)
	if started := c.snapshot().launch; started != nil {
		group.OOMKillsBefore = started.OOM.KillsBefore
	}
	return group, nil
}

// cgroupPath turns the cgroupsPath of an OCI spec into a path in the hierarchy.
func cgroupPath(cgroupsPath string) (resolved string, scope bool) {
	parts := strings.Split(cgroupsPath, ":")
	if strings.HasPrefix(cgroupsPath, "/") || len(parts) != 3 {
		return cgroupsPath, false
	}
	slice, err := cgroup.ExpandSlice(parts[0])
	if err != nil {
		return "", false
	}
	return path.Join(slice, parts[1]+"-"+parts[2]+".scope"), true
}
