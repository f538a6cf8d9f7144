package spec_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/spec"
)

type resources = runtimeapi.LinuxContainerResources

func hugepages(size string, limit uint64) []*runtimeapi.HugepageLimit {
	return []*runtimeapi.HugepageLimit{{PageSize: size, Limit: limit}}
}

func TestAnOrdinaryPodFitsAnyNode(t *testing.T) {
	ordinary := &resources{
		MemoryLimitInBytes: 100, MemorySwapLimitInBytes: 100, OomScoreAdj: -997,
		HugepageLimits: hugepages("2MB", 0), Unified: map[string]string{"memory.oom.group": "1"},
	}
	fitted, err := spec.Limits{}.Fit(ordinary)
	require.NoError(t, err)
	assert.EqualExportedValues(t, &resources{MemoryLimitInBytes: 100}, fitted)

	fitted, err = spec.Limits{Unified: true, Hugepages: true, Swap: true, LeastOOMScore: -1000}.Fit(ordinary)
	require.NoError(t, err)
	assert.EqualExportedValues(t, ordinary, fitted)
}

func TestWhatTheNodeLacksIsRefusedByName(t *testing.T) {
	for field, asked := range map[string]*resources{
		"hugepage_limits":            {HugepageLimits: hugepages("2MB", 1)},
		"memory.high":                {Unified: map[string]string{"memory.high": "1"}},
		"memory_swap_limit_in_bytes": {MemoryLimitInBytes: 1, MemorySwapLimitInBytes: 2},
	} {
		_, err := spec.Limits{}.Fit(asked)
		require.ErrorIs(t, err, errclass.Unsupported)
		assert.ErrorContains(t, err, field)
	}
}

func TestNoSwapUnlessAsked(t *testing.T) {
	fitted, err := spec.Limits{Swap: true}.Fit(&resources{MemoryLimitInBytes: 100})
	require.NoError(t, err)
	assert.EqualValues(t, 100, fitted.GetMemorySwapLimitInBytes())
}

func TestMergeKeepsWhatTheUpdateLeavesOut(t *testing.T) {
	current := &resources{
		CpuShares: 2, CpuQuota: 10, MemoryLimitInBytes: 100, MemorySwapLimitInBytes: 130, CpusetCpus: "0",
		HugepageLimits: append(hugepages("1GB", 1), hugepages("2MB", 2)...), Unified: map[string]string{"a.b": "1", "c.d": "2"},
	}
	merged := spec.MergeResources(current, &resources{CpuQuota: -1, MemoryLimitInBytes: 200, HugepageLimits: hugepages("2MB", 0), Unified: map[string]string{"c.d": "3"}})
	assert.EqualExportedValues(t, &resources{
		CpuShares: 2, CpuQuota: -1, MemoryLimitInBytes: 200, MemorySwapLimitInBytes: 230, CpusetCpus: "0",
		HugepageLimits: append(hugepages("1GB", 1), hugepages("2MB", 0)...), Unified: map[string]string{"a.b": "1", "c.d": "3"},
	}, merged)
	assert.EqualValues(t, 100, current.GetMemoryLimitInBytes())
}
