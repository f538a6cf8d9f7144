package stats

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/criserver/criserver/internal/host/cgroup"
)

// cgroup emits a group's series, and reports whether it still exists. shares is what was asked for,
// if known: cgroup v2 keeps only a weight, and runtimes differ in how they derive it.
func (s series) cgroup(group cgroup.Group, shares int64) bool {
	cpu, detail := group.CPUDetail(), group.MemoryDetail()
	// The reads above return zeros for a group that is gone. Read these two after them: if they work, the group still existed.
	used, cpuErr := group.CPUUsage()
	memory, memoryErr := group.Memory()
	if cpuErr != nil || memoryErr != nil {
		return false
	}
	if shares > 0 && cgroup.Unified() {
		cpu.Shares = uint64(shares)
	}
	s.count(lastSeen, uint64(time.Now().Unix()))
	s.cpu(used, cpu)
	s.memory(memory, detail)
	threads, limit := group.Threads()
	s.count(threadCount, threads)
	s.count(threadLimit, limit.OrZero())
	for device, traffic := range group.IO() {
		s.device(device, traffic)
	}
	for _, families := range pressureFamilies {
		if stalls := group.Pressure(families.resource); stalls != nil {
			s.seconds(families.some, stalls.Some.TotalNanos)
			s.seconds(families.full, stalls.Full.TotalNanos)
		}
	}
	return true
}

func (s series) cpu(used uint64, cpu cgroup.CPUDetail) {
	s.seconds(cpuTotal, used, "total")
	s.seconds(cpuUser, cpu.UserNanos)
	s.seconds(cpuSystem, cpu.SystemNanos)
	s.count(specCPUPeriod, cpu.PeriodMicros)
	s.count(specCPUShares, cpu.Shares)
	if cpu.QuotaMicros != cgroup.Unlimited {
		s.count(specCPUQuota, uint64(cpu.QuotaMicros))
		s.count(cpuPeriods, cpu.Periods)
		s.count(cpuThrottledPeriods, cpu.ThrottledPeriods)
		s.seconds(cpuThrottled, cpu.ThrottledNanos)
	}
}

func (s series) memory(memory cgroup.Memory, detail cgroup.MemoryDetail) {
	s.count(memoryUsed, memory.Usage)
	s.count(memoryWorkingSet, memory.WorkingSet())
	s.count(memoryRSS, memory.RSS)
	s.count(memoryCache, memory.Cache)
	s.count(memoryMapped, memory.MappedFile)
	s.count(memorySwap, memory.Swap)
	s.count(memoryKernel, detail.Kernel)
	s.count(memoryPeak, detail.Peak)
	s.count(memoryLimitHits, detail.LimitHits)
	s.count(oomEvents, detail.OOMKills)
	for _, scope := range []string{"container", "hierarchy"} {
		s.count(memoryFaults, memory.PageFaults, "pgfault", scope)
		s.count(memoryFaults, memory.MajorFaults, "pgmajfault", scope)
	}
	swapLimit := memory.SwapLimit.OrZero()
	if memory.SwapLimit != cgroup.Unlimited && !cgroup.Unified() {
		swapLimit += memory.Limit.OrZero()
	}
	s.count(specMemoryLimit, memory.Limit.OrZero())
	s.count(specSwapLimit, swapLimit)
	s.count(specReservation, detail.Reservation)
}

func (s series) device(device cgroup.Device, traffic cgroup.DeviceIO) {
	name := deviceName(device)
	s.count(fsReadBytes, traffic.ReadBytes, name)
	s.count(fsReads, traffic.Reads, name)
	s.count(fsWriteBytes, traffic.WriteBytes, name)
	s.count(fsWrites, traffic.Writes, name)
	major, minor := strconv.FormatUint(uint64(device.Major), 10), strconv.FormatUint(uint64(device.Minor), 10)
	s.count(blockBytes, traffic.ReadBytes, name, major, minor, "Read")
	s.count(blockBytes, traffic.WriteBytes, name, major, minor, "Write")
}

func (s series) processes(p *process) {
	pids, err := p.group.Processes()
	if err != nil {
		return
	}
	files, sockets := p.descriptors.get(pids)
	s.count(processCount, uint64(len(pids)))
	s.count(openFiles, files)
	s.count(openSockets, sockets)
}

func (s series) layer(l *layer) {
	name := deviceName(cgroup.Device{Major: l.filesystem.Major, Minor: l.filesystem.Minor})
	usage, _ := l.lastCount()
	s.count(fsUsed, usage.Bytes, name)
	if capacity, err := l.filesystem.Capacity(); err == nil {
		s.count(fsLimit, capacity.Bytes, name)
		s.count(fsInodes, capacity.Inodes, name)
		s.count(fsFreeInodes, capacity.FreeInodes, name)
	}
}

func (s series) traffic(families trafficFamilies, t traffic, name string) {
	s.count(families.bytes, t.bytes, name)
	s.count(families.packets, t.packets, name)
	s.count(families.errors, t.errors, name)
	s.count(families.dropped, t.dropped, name)
}

// deviceNames is emptied now and then, because a detached volume's number is given to another.
var deviceNames struct {
	sync.Mutex
	known   map[cgroup.Device]string
	expires time.Time
}

// deviceName returns a name such as /dev/sda1, or the device's number where it has none.
func deviceName(device cgroup.Device) string {
	deviceNames.Lock()
	defer deviceNames.Unlock()
	if now := time.Now(); now.After(deviceNames.expires) {
		deviceNames.known, deviceNames.expires = map[cgroup.Device]string{}, now.Add(time.Minute)
	}
	name, known := deviceNames.known[device]
	if !known {
		name = fmt.Sprintf("%d:%d", device.Major, device.Minor)
		if target, err := os.Readlink("/sys/dev/block/" + name); err == nil {
			// sysfs writes a slash in a name as an exclamation mark.
			name = "/dev/" + strings.ReplaceAll(filepath.Base(target), "!", "/")
		}
		deviceNames.known[device] = name
	}
	return name
}
