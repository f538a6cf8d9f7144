package stats

import (
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/host/cgroup"
)

// Container returns a container's stats. Figures that cannot be read, as after an exit, are left out.
func (c *Collector) Container(container Container) *runtimeapi.ContainerStats {
	status := container.Status
	stats := &runtimeapi.ContainerStats{Attributes: &runtimeapi.ContainerAttributes{
		Id:          status.GetId(),
		Metadata:    status.GetMetadata(),
		Labels:      status.GetLabels(),
		Annotations: status.GetAnnotations(),
	}}
	if stats.Attributes.Metadata == nil {
		// A container whose record was lost has none, and kubelet would panic (makeContainerStats in
		// Kubernetes' pkg/kubelet/stats/cri_stats_provider.go).
		stats.Attributes.Metadata = &runtimeapi.ContainerMetadata{}
	}
	t := c.lookup(status.GetId())
	stats.WritableLayer = layerUsage(t.layer)
	if t.process != nil {
		stats.Cpu = cpuUsage(t.process.group, &t.process.cpu)
		stats.Memory, stats.Swap = memoryUsage(t.process.group)
		stats.Io = ioUsage(t.process.group)
	} else {
		stats.Cpu, stats.Memory = sandboxedUsage(container, t.sandboxCPU)
	}
	return stats
}

func layerUsage(l *layer) *runtimeapi.FilesystemUsage {
	if l == nil {
		return &runtimeapi.FilesystemUsage{Timestamp: time.Now().UnixNano(), UsedBytes: value(0), InodesUsed: value(0)}
	}
	usage, measuredAt := l.lastCount()
	layer := &runtimeapi.FilesystemUsage{Timestamp: measuredAt.UnixNano(), UsedBytes: value(usage.Bytes), InodesUsed: value(usage.Inodes)}
	if l.filesystem.Mountpoint != "" {
		layer.FsId = &runtimeapi.FilesystemIdentifier{Mountpoint: l.filesystem.Mountpoint}
	}
	return layer
}

// cpuUsage leaves out the rate if meter is nil.
func cpuUsage(group cgroup.Group, meter *cpuMeter) *runtimeapi.CpuUsage {
	used, err := group.CPUUsage()
	if err != nil {
		return nil
	}
	now := time.Now()
	usage := &runtimeapi.CpuUsage{Timestamp: now.UnixNano(), UsageCoreNanoSeconds: value(used), Psi: pressure(group, "cpu")}
	if meter != nil {
		usage.UsageNanoCores = valueIf(meter.observe(now, used))
	}
	return usage
}

func memoryUsage(group cgroup.Group) (*runtimeapi.MemoryUsage, *runtimeapi.SwapUsage) {
	memory, err := group.Memory()
	if err != nil {
		return nil, nil
	}
	usage := memoryFigures(memory)
	usage.Psi = pressure(group, "memory")
	if !memory.HasSwap {
		return usage, nil
	}
	return usage, &runtimeapi.SwapUsage{
		Timestamp:          usage.Timestamp,
		SwapUsageBytes:     value(memory.Swap),
		SwapAvailableBytes: valueIf(memory.SwapLimit.Left(memory.Swap)),
	}
}

func memoryFigures(memory cgroup.Memory) *runtimeapi.MemoryUsage {
	return &runtimeapi.MemoryUsage{
		Timestamp:       time.Now().UnixNano(),
		WorkingSetBytes: value(memory.WorkingSet()),
		AvailableBytes:  valueIf(memory.Limit.Left(memory.WorkingSet())),
		UsageBytes:      value(memory.Usage),
		RssBytes:        value(memory.RSS),
		PageFaults:      value(memory.PageFaults),
		MajorPageFaults: value(memory.MajorFaults),
	}
}

func ioUsage(group cgroup.Group) *runtimeapi.IoUsage {
	psi := pressure(group, "io")
	if psi == nil {
		return nil
	}
	return &runtimeapi.IoUsage{Timestamp: time.Now().UnixNano(), Psi: psi}
}

func pressure(group cgroup.Group, resource string) *runtimeapi.PsiStats {
	stalls := group.Pressure(resource)
	if stalls == nil {
		return nil
	}
	data := func(s cgroup.Stall) *runtimeapi.PsiData {
		return &runtimeapi.PsiData{Total: s.TotalNanos, Avg10: s.Avg10, Avg60: s.Avg60, Avg300: s.Avg300}
	}
	return &runtimeapi.PsiStats{Some: data(stalls.Some), Full: data(stalls.Full)}
}

func value(v uint64) *runtimeapi.UInt64Value { return &runtimeapi.UInt64Value{Value: v} }

func valueIf(v uint64, known bool) *runtimeapi.UInt64Value {
	if !known {
		return nil
	}
	return value(v)
}
