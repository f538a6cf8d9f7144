package stats

import (
	"time"

	"github.com/sirupsen/logrus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/cgroup"
)

// askSandbox returns the figures of a running container that the kernel does not show.
func (c Container) askSandbox() (usage backend.Usage, memory cgroup.Memory, known bool) {
	if c.AskSandbox == nil {
		return usage, memory, false
	}
	usage, err := c.AskSandbox()
	if err != nil {
		logrus.WithError(err).WithField("container", c.Status.GetId()).Debug("The sandbox gave no CPU or memory figures")
		return usage, memory, false
	}
	memory = cgroup.Memory{
		Usage: usage.Memory, InactiveFile: usage.InactiveFile, RSS: usage.RSS,
		PageFaults: usage.PageFaults, MajorFaults: usage.MajorFaults, Limit: cgroup.Unlimited,
	}
	if limit := c.Status.GetResources().GetLinux().GetMemoryLimitInBytes(); limit > 0 {
		memory.Limit = cgroup.Limit(limit)
	}
	return usage, memory, true
}

// sandboxedUsage is cpuUsage and memoryUsage for a container in a sandbox.
func sandboxedUsage(container Container, meter *cpuMeter) (*runtimeapi.CpuUsage, *runtimeapi.MemoryUsage) {
	usage, memory, known := container.askSandbox()
	if !known {
		return nil, nil
	}
	now, used := time.Now(), uint64(usage.CPU)
	cpu := &runtimeapi.CpuUsage{Timestamp: now.UnixNano(), UsageCoreNanoSeconds: value(used)}
	if meter != nil {
		cpu.UsageNanoCores = valueIf(meter.observe(now, used))
	}
	return cpu, memoryFigures(memory)
}

// sandboxed emits the few series that a sandbox counts for a container, and reports whether it answered.
func (s series) sandboxed(container Container) bool {
	usage, memory, known := container.askSandbox()
	if known {
		s.count(lastSeen, uint64(time.Now().Unix()))
		s.seconds(cpuTotal, uint64(usage.CPU), "total")
		s.count(memoryUsed, memory.Usage)
		s.count(memoryWorkingSet, memory.WorkingSet())
		s.count(memoryRSS, memory.RSS)
		s.count(specMemoryLimit, memory.Limit.OrZero())
		s.count(threadCount, usage.Threads)
	}
	return known
}
