package stats

import (
	"slices"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/host/cgroup"
)

// Family is a metric, with the name and labels that cAdvisor gives it.
type Family struct {
	Name, Help string
	Counter    bool
	Labels     []string
}

// identityLabels begin every family's labels: id is the cgroup's path, and name the container's ID.
var identityLabels = []string{"container", "id", "image", "name", "namespace", "pod"}

// families is filled by the declarations below.
var families []*Family

func gauge(name, help string, labels ...string) *Family {
	family := &Family{Name: "container_" + name, Help: help, Labels: slices.Concat(identityLabels, labels)}
	families = append(families, family)
	return family
}

func counter(name, help string, labels ...string) *Family {
	family := gauge(name, help, labels...)
	family.Counter = true
	return family
}

var (
	lastSeen  = gauge("last_seen", "When the container was last seen, in seconds since the epoch.")
	startTime = gauge("start_time_seconds", "When the container started, in seconds since the epoch.")

	cpuTotal            = counter("cpu_usage_seconds_total", "CPU time used.", "cpu")
	cpuUser             = counter("cpu_user_seconds_total", "CPU time used in user mode.")
	cpuSystem           = counter("cpu_system_seconds_total", "CPU time used in the kernel.")
	cpuPeriods          = counter("cpu_cfs_periods_total", "Quota periods in which the container ran.")
	cpuThrottledPeriods = counter("cpu_cfs_throttled_periods_total", "Quota periods in which the container was throttled.")
	cpuThrottled        = counter("cpu_cfs_throttled_seconds_total", "Time for which the container was throttled.")
	specCPUPeriod       = gauge("spec_cpu_period", "The CPU quota's period, in microseconds.")
	specCPUQuota        = gauge("spec_cpu_quota", "CPU time allowed in each period, in microseconds.")
	specCPUShares       = gauge("spec_cpu_shares", "The container's CPU shares.")

	memoryUsed       = gauge("memory_usage_bytes", "Memory in use, the page cache included.")
	memoryWorkingSet = gauge("memory_working_set_bytes", "Memory in use, less inactive file pages.")
	memoryRSS        = gauge("memory_rss", "Anonymous memory, in bytes.")
	memoryCache      = gauge("memory_cache", "Page cache, in bytes.")
	memoryMapped     = gauge("memory_mapped_file", "Mapped files, in bytes.")
	memorySwap       = gauge("memory_swap", "Swap in use, in bytes.")
	memoryKernel     = gauge("memory_kernel_usage", "Kernel memory, in bytes.")
	memoryPeak       = gauge("memory_max_usage_bytes", "The most memory that has been in use.")
	memoryLimitHits  = counter("memory_failcnt", "Times that memory use reached the limit.")
	memoryFaults     = counter("memory_failures_total", "Page faults.", "failure_type", "scope")
	oomEvents        = counter("oom_events_total", "Processes killed for lack of memory.")
	specMemoryLimit  = gauge("spec_memory_limit_bytes", "The memory limit, or 0 for none.")
	specSwapLimit    = gauge("spec_memory_swap_limit_bytes", "The limit on swap (with memory on cgroup v1), or 0 for none.")
	specReservation  = gauge("spec_memory_reservation_limit_bytes", "The memory reservation, or 0 for none.")

	processCount = gauge("processes", "Running processes.")
	threadCount  = gauge("threads", "Running threads.")
	threadLimit  = gauge("threads_max", "The limit on threads, or 0 for none.")
	openFiles    = gauge("file_descriptors", "Open file descriptors.")
	openSockets  = gauge("sockets", "Open sockets.")

	fsUsed       = gauge("fs_usage_bytes", "Disk that the writable layer takes.", "device")
	fsLimit      = gauge("fs_limit_bytes", "The size of the writable layer's filesystem.", "device")
	fsInodes     = gauge("fs_inodes_total", "Inodes of the writable layer's filesystem.", "device")
	fsFreeInodes = gauge("fs_inodes_free", "Free inodes of the writable layer's filesystem.", "device")
	fsReadBytes  = counter("fs_reads_bytes_total", "Bytes read from the device.", "device")
	fsReads      = counter("fs_reads_total", "Reads from the device.", "device")
	fsWriteBytes = counter("fs_writes_bytes_total", "Bytes written to the device.", "device")
	fsWrites     = counter("fs_writes_total", "Writes to the device.", "device")
	blockBytes   = counter("blkio_device_usage_total", "Bytes moved to or from the device.", "device", "major", "minor", "operation")

	networkReceived = newTrafficFamilies("receive", "received")
	networkSent     = newTrafficFamilies("transmit", "sent")

	pressureFamilies = []stallFamilies{newStallFamilies("cpu"), newStallFamilies("memory"), newStallFamilies("io")}
)

type trafficFamilies struct{ bytes, packets, errors, dropped *Family }

func newTrafficFamilies(direction, participle string) trafficFamilies {
	prefix := "network_" + direction
	return trafficFamilies{
		bytes:   counter(prefix+"_bytes_total", "Bytes "+participle+" by the pod.", "interface"),
		packets: counter(prefix+"_packets_total", "Packets "+participle+" by the pod.", "interface"),
		errors:  counter(prefix+"_errors_total", "Errors in packets "+participle+" by the pod.", "interface"),
		dropped: counter(prefix+"_packets_dropped_total", "Packets dropped before they were "+participle+".", "interface"),
	}
}

type stallFamilies struct {
	resource   string
	some, full *Family
}

func newStallFamilies(resource string) stallFamilies {
	return stallFamilies{
		resource: resource,
		some:     counter("pressure_"+resource+"_waiting_seconds_total", "Time in which some tasks waited for "+resource+"."),
		full:     counter("pressure_"+resource+"_stalled_seconds_total", "Time in which all tasks waited for "+resource+"."),
	}
}

// Families lists the metrics that this node can emit.
func Families() []*Family {
	return slices.DeleteFunc(slices.Clone(families), func(family *Family) bool {
		return strings.HasPrefix(family.Name, "container_pressure_") && !cgroup.HasPressure()
	})
}

// Descriptors describes every metric that PodMetrics can return on this node.
func (*Collector) Descriptors() []*runtimeapi.MetricDescriptor {
	var descriptors []*runtimeapi.MetricDescriptor
	for _, family := range Families() {
		descriptors = append(descriptors, &runtimeapi.MetricDescriptor{Name: family.Name, Help: family.Help, LabelKeys: family.Labels})
	}
	return descriptors
}
