package stats

import (
	"path"
	"slices"
	"strings"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/host/cgroup"
)

// defaultInterface is the name that CNI plugins are asked to give a pod's interface.
const defaultInterface = "eth0"

// Pod returns the stats of a pod and its containers.
func (c *Collector) Pod(pod Pod) *runtimeapi.PodSandboxStats {
	linux := &runtimeapi.LinuxPodSandboxStats{Network: networkUsage(c.interfaces(pod))}
	var processes int
	for _, container := range pod.Containers {
		linux.Containers = append(linux.Containers, c.Container(container))
		if p := c.lookup(container.Status.GetId()).process; p != nil {
			pids, _ := p.group.Processes()
			processes += len(pids)
		}
	}
	linux.Process = &runtimeapi.ProcessUsage{Timestamp: time.Now().UnixNano(), ProcessCount: value(uint64(processes))}
	linux.Cpu, linux.Memory = sumCPU(linux.Containers), sumMemory(linux.Containers)
	if group, own := pod.ownGroup(); own {
		if cpu := cpuUsage(group, nil); cpu != nil {
			cpu.UsageNanoCores = linux.Cpu.GetUsageNanoCores()
			linux.Cpu = cpu
		}
		if memory, _ := memoryUsage(group); memory != nil {
			linux.Memory = memory
		}
		linux.Io = ioUsage(group)
	}
	attributes := &runtimeapi.PodSandboxAttributes{
		Id:          pod.Status.GetId(),
		Metadata:    pod.Status.GetMetadata(),
		Labels:      pod.Status.GetLabels(),
		Annotations: pod.Status.GetAnnotations(),
	}
	if attributes.Metadata == nil {
		attributes.Metadata = &runtimeapi.PodSandboxMetadata{}
	}
	return &runtimeapi.PodSandboxStats{Attributes: attributes, Linux: linux}
}

// ownGroup returns the cgroup parent if it is this pod's alone. kubelet names such a parent after
// the pod's UID; any other may also hold unrelated processes. A stopped sandbox does not report
// it, because the pod's next sandbox has the same parent and would be counted twice.
func (p Pod) ownGroup() (cgroup.Group, bool) {
	uid, name := p.Status.GetMetadata().GetUid(), path.Base(p.Cgroup)
	named := strings.HasSuffix(name, "pod"+uid) || strings.HasSuffix(name, "pod"+strings.ReplaceAll(uid, "-", "_")+".slice")
	if uid == "" || !named || !p.ready() {
		return cgroup.Group{}, false
	}
	return cgroup.At(p.Cgroup), true
}

func (p Pod) ready() bool { return p.Status.GetState() == runtimeapi.PodSandboxState_SANDBOX_READY }

func sumCPU(containers []*runtimeapi.ContainerStats) *runtimeapi.CpuUsage {
	sum := &runtimeapi.CpuUsage{Timestamp: time.Now().UnixNano(), UsageCoreNanoSeconds: value(0)}
	for _, container := range containers {
		sum.UsageCoreNanoSeconds.Value += container.GetCpu().GetUsageCoreNanoSeconds().GetValue()
		if rate := container.GetCpu().GetUsageNanoCores(); rate != nil {
			sum.UsageNanoCores = value(sum.GetUsageNanoCores().GetValue() + rate.GetValue())
		}
	}
	return sum
}

func sumMemory(containers []*runtimeapi.ContainerStats) *runtimeapi.MemoryUsage {
	sum := func(figure func(*runtimeapi.MemoryUsage) *runtimeapi.UInt64Value) *runtimeapi.UInt64Value {
		total := value(0)
		for _, container := range containers {
			total.Value += figure(container.GetMemory()).GetValue()
		}
		return total
	}
	return &runtimeapi.MemoryUsage{
		Timestamp:       time.Now().UnixNano(),
		WorkingSetBytes: sum((*runtimeapi.MemoryUsage).GetWorkingSetBytes),
		UsageBytes:      sum((*runtimeapi.MemoryUsage).GetUsageBytes),
		RssBytes:        sum((*runtimeapi.MemoryUsage).GetRssBytes),
		PageFaults:      sum((*runtimeapi.MemoryUsage).GetPageFaults),
		MajorPageFaults: sum((*runtimeapi.MemoryUsage).GetMajorPageFaults),
	}
}

func networkUsage(interfaces []netInterface) *runtimeapi.NetworkUsage {
	if len(interfaces) == 0 {
		return nil
	}
	usage := &runtimeapi.NetworkUsage{Timestamp: time.Now().UnixNano()}
	main := slices.IndexFunc(interfaces, func(i netInterface) bool { return i.name == defaultInterface })
	for n, i := range interfaces {
		counters := &runtimeapi.NetworkInterfaceUsage{
			Name:    i.name,
			RxBytes: value(i.received.bytes), RxErrors: value(i.received.errors),
			TxBytes: value(i.sent.bytes), TxErrors: value(i.sent.errors),
		}
		if n == max(main, 0) {
			usage.DefaultInterface = counters
		} else {
			usage.Interfaces = append(usage.Interfaces, counters)
		}
	}
	return usage
}
