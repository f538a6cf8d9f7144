package cgroup

import "bytes"

const (
	nanosPerMicro = 1000
	// nanosPerTick follows from USER_HZ, which is 100 on every architecture that Go supports.
	nanosPerTick = 10_000_000
)

// CPUUsage returns the nanoseconds of CPU that the group has used.
func (g Group) CPUUsage() (uint64, error) {
	if !g.unified() {
		return g.number("cpuacct", "cpuacct.usage")
	}
	var micros uint64
	err := g.fields("cpu", "cpu.stat", field{"usage_usec", &micros})
	return micros * nanosPerMicro, err
}

// CPUDetail says how a group's CPU was used and is limited. What the kernel lacks is zero.
type CPUDetail struct {
	UserNanos, SystemNanos    uint64
	Periods, ThrottledPeriods uint64
	ThrottledNanos            uint64
	Shares, PeriodMicros      uint64
	QuotaMicros               Limit
}

// CPUDetail reads the figures that only metrics need.
func (g Group) CPUDetail() CPUDetail {
	cpu := CPUDetail{QuotaMicros: Unlimited}
	if !g.unified() {
		_ = g.fields("cpuacct", "cpuacct.stat", field{"user", &cpu.UserNanos}, field{"system", &cpu.SystemNanos})
		cpu.UserNanos *= nanosPerTick
		cpu.SystemNanos *= nanosPerTick
		_ = g.fields("cpu", "cpu.stat", field{"nr_periods", &cpu.Periods},
			field{"nr_throttled", &cpu.ThrottledPeriods}, field{"throttled_time", &cpu.ThrottledNanos})
		cpu.Shares = g.optional("cpu", "cpu.shares")
		cpu.PeriodMicros = g.optional("cpu", "cpu.cfs_period_us")
		cpu.QuotaMicros = g.limit("cpu", "cpu.cfs_quota_us")
		return cpu
	}
	_ = g.fields("cpu", "cpu.stat", field{"user_usec", &cpu.UserNanos}, field{"system_usec", &cpu.SystemNanos},
		field{"nr_periods", &cpu.Periods}, field{"nr_throttled", &cpu.ThrottledPeriods},
		field{"throttled_usec", &cpu.ThrottledNanos})
	cpu.UserNanos *= nanosPerMicro
	cpu.SystemNanos *= nanosPerMicro
	cpu.ThrottledNanos *= nanosPerMicro
	_ = g.read("cpu", "cpu.max", func(text []byte) {
		quota, period, _ := bytes.Cut(text, []byte(" "))
		cpu.QuotaMicros, cpu.PeriodMicros = parseLimit(quota), parseNumber(period)
	})
	if weight := g.optional("cpu", "cpu.weight"); weight > 0 {
		// kubelet maps shares of 2 to 262144 linearly onto weights of 1 to 10000
		// (getCPUWeight in Kubernetes' pkg/kubelet/cm/cgroup_manager_linux.go).
		cpu.Shares = 2 + (weight-1)*262142/9999
	}
	return cpu
}
