package docker

import (
	"cmp"
	"context"
	"strings"

	"github.com/docker/docker/api/types/container"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

const (
	// minMemory is the least that Docker accepts (linuxMinMemory in its daemon/daemon_unix.go). For a
	// lower limit Docker is given this one, and the real one is among the cgroupSettings.
	minMemory = 6 << 20
	unlimited = -1
)

func engineResources(r *runtimeapi.LinuxContainerResources) container.Resources {
	resources := container.Resources{
		CPUPeriod:  r.GetCpuPeriod(),
		CPUQuota:   r.GetCpuQuota(),
		CPUShares:  r.GetCpuShares(),
		CpusetCpus: r.GetCpusetCpus(),
		CpusetMems: r.GetCpusetMems(),
	}
	if memory := r.GetMemoryLimitInBytes(); memory > 0 {
		resources.Memory, resources.MemorySwap = max(memory, minMemory), r.GetMemorySwapLimitInBytes()
		if resources.MemorySwap > 0 {
			// This limit counts memory too, so it rises with it and the allowance of swap stays the same.
			resources.MemorySwap += resources.Memory - memory
		}
	}
	return resources
}

// ulimits beat those of daemon.json, name by name. Unlimited, the largest number, becomes Docker's -1.
func ulimits(rlimits []specs.POSIXRlimit) []*container.Ulimit {
	var translated []*container.Ulimit
	for _, limit := range rlimits {
		name := strings.ToLower(strings.TrimPrefix(limit.Type, "RLIMIT_"))
		translated = append(translated, &container.Ulimit{Name: name, Soft: int64(limit.Soft), Hard: int64(limit.Hard)})
	}
	return translated
}

// Update implements backend.Containers.
func (b *Backend) Update(ctx context.Context, ref backend.Ref, r *runtimeapi.LinuxContainerResources) error {
	d, err := b.daemon()
	if err != nil {
		return err
	}
	resources, files := engineResources(r), cgroupSettings(r)
	before, err := d.inspect(ctx, ref.ID)
	if err != nil {
		return err
	}
	if err := canUpdate(&before.HostConfig.Resources, &resources); err != nil {
		return err
	}

	cached := b.containers.get(ref.ID)
	cached.cgroupMu.Lock()
	defer cached.cgroupMu.Unlock()
	if err := d.update(ctx, ref.ID, resources); err != nil {
		return err
	}
	// Docker's update may have reset these files, so they are written even if they are unchanged.
	if err := writeCgroup(before.State.Pid, ref.ID, files); err != nil {
		return err
	}
	saved := loadInfo(ref)
	saved.CgroupFiles = files
	return saved.save(ref)
}

// canUpdate refuses to lift a limit that Docker would keep, since it reads zero as "unchanged"
// (UpdateContainer in moby's daemon/container/container_unix.go).
func canUpdate(old, wanted *container.Resources) error {
	const reason = "Docker can change this limit, but not lift it"
	switch {
	case old.Memory > 0 && wanted.Memory == 0:
		return unsupported("resources.memory_limit_in_bytes", reason)
	case old.CpusetCpus != "" && wanted.CpusetCpus == "":
		return unsupported("resources.cpuset_cpus", reason)
	case old.CpusetMems != "" && wanted.CpusetMems == "":
		return unsupported("resources.cpuset_mems", reason)
	}
	return nil
}

func (d *daemon) update(ctx context.Context, id string, resources container.Resources) error {
	if d.info.CPUCfsQuota {
		resources.CPUQuota = cmp.Or(resources.CPUQuota, unlimited)
	}
	_, err := ask(d, "container_update", func() (container.UpdateResponse, error) {
		return d.api.ContainerUpdate(ctx, id, container.UpdateConfig{Resources: resources})
	})
	return err
}
