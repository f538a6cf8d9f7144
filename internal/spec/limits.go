package spec

import (
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/cgroup"
)

// oomGroup is sent by kubelet for ordinary pods. cgroup v1 has no such setting, and kills one process.
const oomGroup = "memory.oom.group"

// The kernel moves CPU shares into this range, and runc then fails because they are not what it wrote.
const leastShares, mostShares = 2, 1 << 18

// Limits says what the kernel here can enforce.
type Limits struct {
	Unified, Hugepages, Swap bool
	// LeastOOMScore is above -1000 where we lack CAP_SYS_RESOURCE, and so cannot go below our own.
	LeastOOMScore int64
}

// ProbeLimits looks at this node.
func ProbeLimits() Limits {
	node := Limits{Unified: cgroup.Unified(), Hugepages: cgroup.HasController("hugetlb"), Swap: cgroup.HasSwap(), LeastOOMScore: -1000}
	if !mayRaiseLimits() {
		own, _ := os.ReadFile("/proc/self/oom_score_adj")
		node.LeastOOMScore, _ = strconv.ParseInt(strings.TrimSpace(string(own)), 10, 64)
	}
	return node
}

// Fit returns the resources to apply. It drops only what asks for nothing here, and refuses the rest by name.
func (n Limits) Fit(asked *runtimeapi.LinuxContainerResources) (*runtimeapi.LinuxContainerResources, error) {
	fitted := &runtimeapi.LinuxContainerResources{}
	proto.Merge(fitted, asked)
	fitted.OomScoreAdj = max(fitted.OomScoreAdj, n.LeastOOMScore)
	if fitted.CpuShares > 0 {
		fitted.CpuShares = min(max(fitted.CpuShares, leastShares), mostShares)
	}

	if !n.Hugepages {
		if slices.ContainsFunc(fitted.HugepageLimits, func(l *runtimeapi.HugepageLimit) bool { return l.GetLimit() > 0 }) {
			return nil, errclass.Unsupported.Errorf("hugepage_limits: this node has no hugetlb cgroup controller (enable it, or ask for no huge pages)")
		}
		fitted.HugepageLimits = nil
	}
	if !n.Unified {
		delete(fitted.Unified, oomGroup)
		if len(fitted.Unified) > 0 {
			return nil, errclass.Unsupported.Errorf("unified: %s needs cgroup v2, and this node has v1", strings.Join(slices.Sorted(maps.Keys(fitted.Unified)), ", "))
		}
		fitted.Unified = nil
	}
	memory, swap := fitted.MemoryLimitInBytes, fitted.MemorySwapLimitInBytes
	switch {
	case n.Swap && swap == 0:
		// A container gets swap only by asking. Docker's default would be as much again as its memory.
		fitted.MemorySwapLimitInBytes = memory
	case !n.Swap && swap > 0 && swap != memory:
		return nil, errclass.Unsupported.Errorf("memory_swap_limit_in_bytes: this node's kernel does not account swap (boot it with swapaccount=1)")
	case !n.Swap:
		fitted.MemorySwapLimitInBytes = 0
	}
	return fitted, nil
}

// MergeResources lays an update over the current resources. What the update leaves at zero stays as it is.
func MergeResources(current, update *runtimeapi.LinuxContainerResources) *runtimeapi.LinuxContainerResources {
	merged := &runtimeapi.LinuxContainerResources{}
	proto.Merge(merged, current)
	merged.HugepageLimits = slices.DeleteFunc(merged.HugepageLimits, func(old *runtimeapi.HugepageLimit) bool {
		return slices.ContainsFunc(update.GetHugepageLimits(), func(l *runtimeapi.HugepageLimit) bool { return l.GetPageSize() == old.GetPageSize() })
	})
	// The swap limit includes memory, so it moves with it and the allowance stays the same.
	if memory, swap := update.GetMemoryLimitInBytes(), merged.MemorySwapLimitInBytes; swap > 0 && memory > 0 {
		merged.MemorySwapLimitInBytes = memory + swap - merged.MemoryLimitInBytes
	} else if memory < 0 {
		merged.MemorySwapLimitInBytes = 0
	}
	proto.Merge(merged, update)
	return merged
}
