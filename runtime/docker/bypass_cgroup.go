package docker

import (
	"context"
	"fmt"
	"maps"
	"path"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/internal/host/cgroup"
)

// Cgroup implements backend.Containers. It does not ask the daemon, whose API does not say.
func (*Backend) Cgroup(_ context.Context, ref backend.Ref) (backend.Cgroup, error) {
	return loadInfo(ref).onHost(ref.ID).Cgroup, nil
}

func (i containerInfo) onHost(id string) host.Container {
	if i.CgroupParent == "" || id == "" {
		return host.Container{ID: id}
	}
	return host.ContainerAt(id, i.cgroupsPath(id))
}

// cgroupsPath names the container's cgroup as Docker does in its OCI spec (withCgroups in moby's daemon/oci_linux.go).
func (i containerInfo) cgroupsPath(id string) string {
	if i.Systemd {
		return i.CgroupParent + ":docker:" + id
	}
	return path.Join(i.CgroupParent, id)
}

// cgroupSettings returns the limits that the Engine API cannot express.
func cgroupSettings(r *runtimeapi.LinuxContainerResources) cgroup.Settings {
	settings := cgroup.HugePageSettings(r.GetHugepageLimits())
	if memory := r.GetMemoryLimitInBytes(); memory > 0 && memory < minMemory {
		settings.SetLimit("memory", uint64(memory))
		// On v1 this limit counts memory too, and may never be the lower of the two. Its name sorts
		// after the other's, so it is lowered second.
		if swap := r.GetMemorySwapLimitInBytes(); swap > 0 && !cgroup.Unified() {
			settings.SetLimit("memory.memsw", uint64(swap))
		}
	}
	maps.Copy(settings, r.GetUnified())
	return settings
}

// writeCgroup does nothing if the process has ended.
func writeCgroup(pid int, id string, settings cgroup.Settings) error {
	if len(settings) == 0 {
		return nil
	}
	group, err := cgroup.OfProcess(pid, id)
	if err == nil {
		err = group.Apply(settings)
	}
	if err != nil && host.InContainer(pid, id) {
		return fmt.Errorf("resources: apply hugepage_limits, unified, or a memory_limit_in_bytes below 6 MiB: %w", err)
	}
	return nil
}

// applyCgroupSettings writes a running container's saved settings, once for each run of this server:
// the last run may have ended between the container's start and the write.
func (c *cachedContainer) applyCgroupSettings(ref backend.Ref, pid int) error {
	c.cgroupMu.Lock()
	defer c.cgroupMu.Unlock()
	if c.cgroupWritten {
		return nil
	}
	err := writeCgroup(pid, ref.ID, loadInfo(ref).CgroupFiles)
	c.cgroupWritten = err == nil
	return err
}
