package validate

import (
	"cmp"
	"regexp"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// runc quotes a setting that the kernel turns down, so these are bounded for the same reason as a [Path].
const (
	maxCPUListBytes      = 16 << 10
	maxUnifiedValueBytes = 4 << 10
)

var (
	cpuList    = regexp.MustCompile(`^(\d+(-\d+)?(,\d+(-\d+)?)*)?$`)
	pageSize   = regexp.MustCompile(`^[1-9]\d{0,9}[KMG]B$`)
	unifiedKey = regexp.MustCompile(`^[a-z_]+(\.[A-Za-z0-9_]+)+$`)
	// membership are the cgroup files that move or kill processes, where the others set limits.
	membership = regexp.MustCompile(`^cgroup\.(procs|threads|kill|freeze|type|subtree_control)$`)
)

// Resources checks the resources at field. A limit of -1 means none.
func Resources(field string, r *runtimeapi.LinuxContainerResources) error {
	for _, value := range []struct {
		name       string
		got, least int64
	}{
		{"cpu_period", r.GetCpuPeriod(), 0},
		{"cpu_quota", r.GetCpuQuota(), -1},
		{"cpu_shares", r.GetCpuShares(), 0},
		{"memory_limit_in_bytes", r.GetMemoryLimitInBytes(), -1},
		{"memory_swap_limit_in_bytes", r.GetMemorySwapLimitInBytes(), -1},
	} {
		if value.got < value.least {
			return invalid("%s.%s %d is negative", field, value.name, value.got)
		}
	}
	if err := cmp.Or(
		length(field+".cpuset_cpus", r.GetCpusetCpus(), maxCPUListBytes),
		length(field+".cpuset_mems", r.GetCpusetMems(), maxCPUListBytes),
	); err != nil {
		return err
	}
	switch swap := r.GetMemorySwapLimitInBytes(); {
	case r.GetOomScoreAdj() < -1000 || r.GetOomScoreAdj() > 1000:
		return invalid("%s.oom_score_adj %d is outside -1000 to 1000", field, r.GetOomScoreAdj())
	case swap > 0 && swap < r.GetMemoryLimitInBytes():
		return invalid("%s.memory_swap_limit_in_bytes counts memory too, so it cannot be below memory_limit_in_bytes", field)
	case !cpuList.MatchString(r.GetCpusetCpus()):
		return invalid("%s.cpuset_cpus %q is not a list such as 0-2,5", field, r.GetCpusetCpus())
	case !cpuList.MatchString(r.GetCpusetMems()):
		return invalid("%s.cpuset_mems %q is not a list such as 0-2,5", field, r.GetCpusetMems())
	}
	for _, limit := range r.GetHugepageLimits() {
		if !pageSize.MatchString(limit.GetPageSize()) {
			return invalid("%s.hugepage_limits.page_size %.256q is not a size such as 2MB", field, limit.GetPageSize())
		}
	}
	for key, value := range r.GetUnified() {
		if err := cmp.Or(Path(field+".unified key", key), length(field+".unified value of "+key, value, maxUnifiedValueBytes)); err != nil {
			return err
		}
		if !unifiedKey.MatchString(key) || membership.MatchString(key) {
			return invalid("%s.unified key %q is not a cgroup setting such as memory.high", field, key)
		}
	}
	return nil
}

// Limits checks the whole of a container's resources, which the kernel will be given.
func Limits(field string, r *runtimeapi.LinuxContainerResources) error {
	const leastMicros, mostPeriodMicros = 1000, 1_000_000
	if err := Resources(field, r); err != nil {
		return err
	}
	switch period, quota := r.GetCpuPeriod(), r.GetCpuQuota(); {
	case period != 0 && (period < leastMicros || period > mostPeriodMicros):
		return invalid("%s.cpu_period %d is outside %d to %d microseconds", field, period, leastMicros, mostPeriodMicros)
	case quota > 0 && quota < leastMicros:
		return invalid("%s.cpu_quota %d is below %d microseconds", field, quota, leastMicros)
	case r.GetMemorySwapLimitInBytes() > 0 && r.GetMemoryLimitInBytes() <= 0:
		return invalid("%s.memory_swap_limit_in_bytes needs memory_limit_in_bytes", field)
	}
	return nil
}

// Update checks a request to change a container's resources.
func Update(request *runtimeapi.UpdateContainerResourcesRequest) error {
	return cmp.Or(linuxOnly("windows", request.GetWindows() != nil), Resources("linux", request.GetLinux()))
}
