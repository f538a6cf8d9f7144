package ocispec

import (
	"maps"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// unlimited lifts a limit. A runtime that is told nothing keeps the old one.
const unlimited = -1

// SetResources replaces what CRI can express, and lifts the limits that wanted no longer has.
func SetResources(resources *specs.LinuxResources, wanted *runtimeapi.LinuxContainerResources) {
	if resources.CPU == nil {
		resources.CPU = &specs.LinuxCPU{}
	}
	cpu := resources.CPU
	cpu.Shares = unlessZero(uint64(wanted.GetCpuShares()))
	cpu.Period = unlessZero(uint64(wanted.GetCpuPeriod()))
	cpu.Quota = limit(cpu.Quota, wanted.GetCpuQuota())
	cpu.Cpus, cpu.Mems = wanted.GetCpusetCpus(), wanted.GetCpusetMems()

	if resources.Memory == nil {
		resources.Memory = &specs.LinuxMemory{}
	}
	memory := resources.Memory
	memory.Limit = limit(memory.Limit, wanted.GetMemoryLimitInBytes())
	memory.Swap = limit(memory.Swap, wanted.GetMemorySwapLimitInBytes())

	resources.HugepageLimits = nil
	for _, pages := range wanted.GetHugepageLimits() {
		resources.HugepageLimits = append(resources.HugepageLimits, specs.LinuxHugepageLimit{Pagesize: pages.GetPageSize(), Limit: pages.GetLimit()})
	}
	resources.Unified = maps.Clone(wanted.GetUnified())
}

func limit(old *int64, wanted int64) *int64 {
	if wanted == 0 && old != nil {
		wanted = unlimited
	}
	return unlessZero(wanted)
}

func unlessZero[T int64 | uint64](value T) *T {
	if value == 0 {
		return nil
	}
	return &value
}
