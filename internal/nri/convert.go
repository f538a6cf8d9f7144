package nri

import (
	"errors"
	"maps"

	"github.com/containerd/nri/pkg/api"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/proto/statev1"
)

func podOf(record *statev1.Pod) *api.PodSandbox {
	config, paths := record.GetConfig(), record.GetNamespaces()
	linux := &api.LinuxPodSandbox{
		CgroupParent: config.GetLinux().GetCgroupParent(),
		PodOverhead:  resourcesToNRI(config.GetLinux().GetOverhead()), PodResources: resourcesToNRI(config.GetLinux().GetResources()),
	}
	for _, namespace := range []*api.LinuxNamespace{
		{Type: string(specs.NetworkNamespace), Path: paths.GetNet()}, {Type: string(specs.IPCNamespace), Path: paths.GetIpc()},
		{Type: string(specs.UTSNamespace), Path: paths.GetUts()}, {Type: string(specs.UserNamespace), Path: paths.GetUser()},
	} {
		if namespace.GetPath() != "" {
			linux.Namespaces = append(linux.Namespaces, namespace)
		}
	}
	return &api.PodSandbox{
		Id: record.GetId(), Name: config.GetMetadata().GetName(), Uid: config.GetMetadata().GetUid(), Namespace: config.GetMetadata().GetNamespace(),
		Labels: config.GetLabels(), Annotations: config.GetAnnotations(), RuntimeHandler: record.GetHandler(),
		Linux: linux, Pid: uint32(record.GetPausePid()), Ips: record.GetIps(),
	}
}

// rememberSpec keeps what plugins want to know of a spec, so that later events and a later run have it.
func (p *Plugins) rememberSpec(record *statev1.Container, spec *specs.Spec) (err error) {
	p.rememberProcess(record, spec.Process)
	user := spec.Process.User
	view := &api.Container{
		Annotations: spec.Annotations, Mounts: api.FromOCIMounts(spec.Mounts), Hooks: api.FromOCIHooks(spec.Hooks),
		User: &api.User{Uid: user.UID, Gid: user.GID, AdditionalGids: user.AdditionalGids},
		Linux: &api.LinuxContainer{
			Namespaces: api.FromOCILinuxNamespaces(spec.Linux.Namespaces), Devices: api.FromOCILinuxDevices(spec.Linux.Devices),
			OomScoreAdj: api.Int(spec.Process.OOMScoreAdj), CgroupsPath: spec.Linux.CgroupsPath, Sysctl: spec.Linux.Sysctl,
		},
	}
	for _, limit := range spec.Process.Rlimits {
		view.Rlimits = append(view.Rlimits, &api.POSIXRlimit{Type: limit.Type, Hard: limit.Hard, Soft: limit.Soft})
	}
	record.NriView, err = proto.Marshal(view)
	return err
}

var states = map[statev1.Container_Phase]api.ContainerState{
	statev1.Container_CREATING: api.ContainerState_CONTAINER_UNKNOWN,
	statev1.Container_CREATED:  api.ContainerState_CONTAINER_CREATED,
	statev1.Container_STARTING: api.ContainerState_CONTAINER_CREATED,
	statev1.Container_RUNNING:  api.ContainerState_CONTAINER_RUNNING,
	statev1.Container_EXITED:   api.ContainerState_CONTAINER_STOPPED,
}

// containerOf shares nothing with the record, because the library edits what it is given.
func containerOf(record *statev1.Container) *api.Container {
	c := &api.Container{Annotations: map[string]string{}, Linux: &api.LinuxContainer{}}
	maps.Copy(c.Annotations, record.GetAnnotations())
	// A container made while NRI was off has no view, and is described by its record alone.
	_ = proto.UnmarshalOptions{Merge: true}.Unmarshal(record.GetNriView(), c)
	c.Id, c.PodSandboxId, c.Name = record.GetKey(), record.GetPodId(), record.GetMetadata().GetName()
	c.State, c.Labels, c.Pid = states[record.GetPhase()], maps.Clone(record.GetLabels()), uint32(record.GetPid())
	c.CreatedAt, c.StartedAt, c.FinishedAt = record.GetCreatedAt(), record.GetStartedAt(), record.GetFinishedAt()
	c.ExitCode, c.StatusReason, c.StatusMessage = record.GetExitCode(), record.GetReason(), record.GetMessage()
	c.Linux.Resources = resourcesToNRI(record.GetResources())
	return c
}

func resourcesToNRI(r *runtimeapi.LinuxContainerResources) *api.LinuxResources {
	if r == nil {
		return nil
	}
	converted := &api.LinuxResources{
		Memory:  &api.LinuxMemory{Limit: optional(r.GetMemoryLimitInBytes()), Swap: optional(r.GetMemorySwapLimitInBytes())},
		Cpu:     &api.LinuxCPU{Quota: optional(r.GetCpuQuota()), Cpus: r.GetCpusetCpus(), Mems: r.GetCpusetMems()},
		Unified: maps.Clone(r.GetUnified()),
	}
	if r.GetCpuShares() != 0 {
		converted.Cpu.Shares = api.UInt64(uint64(r.GetCpuShares()))
	}
	if r.GetCpuPeriod() != 0 {
		converted.Cpu.Period = api.UInt64(uint64(r.GetCpuPeriod()))
	}
	for _, limit := range r.GetHugepageLimits() {
		converted.HugepageLimits = append(converted.HugepageLimits, &api.HugepageLimit{PageSize: limit.GetPageSize(), Limit: limit.GetLimit()})
	}
	return converted
}

func optional(value int64) *api.OptionalInt64 {
	if value == 0 {
		return nil
	}
	return api.Int64(value)
}

func resourcesToCRI(r *api.LinuxResources) *runtimeapi.LinuxContainerResources {
	cpu, memory := r.GetCpu(), r.GetMemory()
	converted := &runtimeapi.LinuxContainerResources{
		CpuPeriod: int64(cpu.GetPeriod().GetValue()), CpuQuota: cpu.GetQuota().GetValue(), CpuShares: int64(cpu.GetShares().GetValue()),
		CpusetCpus: cpu.GetCpus(), CpusetMems: cpu.GetMems(), Unified: r.GetUnified(),
		MemoryLimitInBytes: memory.GetLimit().GetValue(), MemorySwapLimitInBytes: memory.GetSwap().GetValue(),
	}
	for _, limit := range r.GetHugepageLimits() {
		converted.HugepageLimits = append(converted.HugepageLimits, &runtimeapi.HugepageLimit{PageSize: limit.GetPageSize(), Limit: limit.GetLimit()})
	}
	return converted
}

func resourcesOfSpec(spec *specs.Spec, before *runtimeapi.LinuxContainerResources) *runtimeapi.LinuxContainerResources {
	converted := resourcesToCRI(api.FromOCILinuxResources(spec.Linux.Resources, nil))
	converted.OomScoreAdj = before.GetOomScoreAdj()
	if score := spec.Process.OOMScoreAdj; score != nil {
		converted.OomScoreAdj = int64(*score)
	}
	return converted
}

// updateOf refuses an update that CRI's resources cannot carry whole.
func updateOf(wire *api.ContainerUpdate) (Update, error) {
	asked := wire.GetLinux().GetResources()
	update := Update{ContainerID: wire.GetContainerId(), Resources: resourcesToCRI(asked), MayFail: wire.GetIgnoreFailure()}
	cpu, memory := asked.GetCpu(), asked.GetMemory()
	beyondCRI := asked.GetBlockioClass().GetValue() != "" || asked.GetRdtClass().GetValue() != "" || asked.GetPids() != nil ||
		cpu.GetRealtimePeriod() != nil || cpu.GetRealtimeRuntime() != nil ||
		memory.GetReservation() != nil || memory.GetSwappiness() != nil || memory.GetDisableOomKiller() != nil
	if beyondCRI && !update.MayFail {
		return update, errors.New("an update may change only CPU shares, quota, period and sets, memory, swap, huge pages and unified keys")
	}
	return update, nil
}

func updatesOf(wire []*api.ContainerUpdate) ([]Update, error) {
	var updates []Update
	for _, one := range wire {
		if one == nil {
			continue
		}
		update, err := updateOf(one)
		if err != nil {
			return nil, err
		}
		updates = append(updates, update)
	}
	return updates, nil
}
