package docker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/docker/docker/api/types/container"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/internal/host/cgroup"
)

const (
	// minMemory is the least that Docker accepts (linuxMinMemory in its daemon/daemon_unix.go). For a
	// lower limit Docker is given this one, and the real one is among the cgroupFiles.
	minMemory = 6 << 20
	unlimited = -1
)

func engineResources(r *runtimeapi.LinuxContainerResources) (container.Resources, error) {
	resources := container.Resources{
		CPUPeriod:  r.GetCpuPeriod(),
		CPUQuota:   r.GetCpuQuota(),
		CPUShares:  r.GetCpuShares(),
		CpusetCpus: r.GetCpusetCpus(),
		CpusetMems: r.GetCpusetMems(),
	}
	memory, swap := r.GetMemoryLimitInBytes(), r.GetMemorySwapLimitInBytes()
	switch {
	case memory > 0:
		// Both count memory and swap together. Left unset, Docker would allow as much swap as memory.
		resources.Memory, resources.MemorySwap = max(memory, minMemory), cmp.Or(swap, memory)
		if resources.MemorySwap != unlimited {
			resources.MemorySwap += resources.Memory - memory
		}
	case swap > 0:
		return resources, errclass.Invalid.Errorf("resources.memory_swap_limit_in_bytes needs memory_limit_in_bytes too")
	}
	return resources, nil
}

// cgroupFiles returns the limits that the Engine API cannot express.
func cgroupFiles(r *runtimeapi.LinuxContainerResources) (map[string]string, error) {
	files := map[string]string{}
	suffix := ".limit_in_bytes"
	if cgroup.Unified() {
		suffix = ".max"
	}
	if memory := r.GetMemoryLimitInBytes(); memory > 0 && memory < minMemory {
		files["memory"+suffix] = strconv.FormatInt(memory, 10)
		// v1 counts memory in this limit too. It may not be the lower of the two, and its name sorts it second.
		if swap := r.GetMemorySwapLimitInBytes(); swap > 0 && !cgroup.Unified() {
			files["memory.memsw"+suffix] = strconv.FormatInt(swap, 10)
		}
	}
	for _, limit := range r.GetHugepageLimits() {
		if strings.ContainsAny(limit.GetPageSize(), "/.") {
			return nil, errclass.Invalid.Errorf("resources.hugepage_limits: %q is not a page size", limit.GetPageSize())
		}
		value := strconv.FormatUint(limit.GetLimit(), 10)
		files["hugetlb."+limit.GetPageSize()+suffix] = value
		files["hugetlb."+limit.GetPageSize()+reservations+suffix] = value
	}
	for file, value := range r.GetUnified() {
		if controller, _, dotted := strings.Cut(file, "."); !dotted || controller == "" || strings.Contains(file, "/") {
			return nil, errclass.Invalid.Errorf("resources.unified: %q is not a cgroup file", file)
		}
		files[file] = value
	}
	return files, nil
}

// reservations marks hugetlb files that kernels before 5.7 lack.
const reservations = ".rsvd"

// writeCgroup does nothing if the process has ended.
func writeCgroup(pid int, id string, files map[string]string) error {
	if len(files) == 0 {
		return nil
	}
	group, err := cgroup.OfProcess(pid, id)
	for _, file := range slices.Sorted(maps.Keys(files)) {
		if err != nil {
			break
		}
		controller, _, _ := strings.Cut(file, ".")
		err = group.Write(controller, file, files[file])
		if errors.Is(err, os.ErrNotExist) && strings.Contains(file, reservations) {
			err = nil
		}
	}
	if err != nil && host.InContainer(pid, id) {
		return fmt.Errorf("resources: apply hugepage_limits, unified, or a memory_limit_in_bytes below 6 MiB: %w", err)
	}
	return nil
}

// limitOnce writes a running container's cgroup files. It does so again after our restart, which
// may have come between the start and the write.
func (known *remembered) limitOnce(ref backend.Ref, pid int) error {
	known.limits.Lock()
	defer known.limits.Unlock()
	if known.limited {
		return nil
	}
	err := writeCgroup(pid, ref.ID, loadRecord(ref).CgroupFiles)
	known.limited = err == nil
	return err
}

// Update applies a whole new set of resources.
func (b *Backend) Update(ctx context.Context, ref backend.Ref, r *runtimeapi.LinuxContainerResources) error {
	d, err := b.daemon()
	if err != nil {
		return err
	}
	resources, err := engineResources(r)
	if err != nil {
		return err
	}
	files, err := cgroupFiles(r)
	if err != nil {
		return err
	}
	before, err := d.inspect(ctx, ref.ID)
	if err != nil {
		return err
	}
	if err := canUpdate(&before.HostConfig.Resources, &resources); err != nil {
		return err
	}

	known := b.containers.get(ref.ID)
	known.limits.Lock()
	defer known.limits.Unlock()
	if err := d.update(ctx, ref.ID, resources); err != nil {
		return err
	}
	// Docker's update may have reset these files, so they are written even if they are unchanged.
	if err := writeCgroup(before.State.Pid, ref.ID, files); err != nil {
		return err
	}
	saved := loadRecord(ref)
	saved.CgroupFiles = files
	return saved.save(ref)
}

// canUpdate refuses to lift a limit that Docker would keep, since it reads zero as "unchanged".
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
