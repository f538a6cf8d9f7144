package contract

import (
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

const statsMiB = 1 << 20

// statsHold64MiB is a script that fills 64 MiB and keeps it: dd blocks on the pipe with its buffer full.
// Zeros would not do, since Linux 6.12 drops them from huge pages when memory is short.
const statsHold64MiB = "dd if=/dev/urandom bs=64M count=1 iflag=fullblock | sleep 86400"

func statsOf(t testing.TB, client *testbed.Client, c *testbed.Container) *runtimeapi.ContainerStats {
	t.Helper()
	reply, err := client.Runtime.ContainerStats(t.Context(), &runtimeapi.ContainerStatsRequest{ContainerId: c.ID})
	require.NoError(t, err)
	return reply.GetStats()
}

func statsOfPod(t testing.TB, client *testbed.Client, pod *testbed.Pod) *runtimeapi.LinuxPodSandboxStats {
	t.Helper()
	reply, err := client.Runtime.PodSandboxStats(t.Context(), &runtimeapi.PodSandboxStatsRequest{PodSandboxId: pod.ID})
	require.NoError(t, err)
	return reply.GetStats().GetLinux()
}

// statsAwait waits until a figure is present and between two bounds.
func statsAwait(t testing.TB, what string, low, high uint64, figure func() *runtimeapi.UInt64Value) {
	t.Helper()
	testbed.Eventually(t, what, func() error {
		if got := figure(); got == nil || got.GetValue() < low || got.GetValue() > high {
			return fmt.Errorf("it is [%v], not %d to %d", got, low, high)
		}
		return nil
	})
}

func statsLimits(cpuQuota, memory, memoryAndSwap int64) testbed.ContainerOption {
	return func(config *runtimeapi.ContainerConfig) {
		resources := config.GetLinux().GetResources()
		resources.CpuShares, resources.CpuQuota = 1024, cpuQuota
		resources.MemoryLimitInBytes, resources.MemorySwapLimitInBytes = memory, memoryAndSwap
	}
}

func TestStatsCPUBurn(t *testing.T) {
	t.Parallel()
	n := testbed.Use(t)
	pod := n.RunPod()
	idle := pod.Start()
	// The quota holds it to a tenth of a core, which even a loaded machine can spare.
	burner := pod.Start(testbed.Shell("while :; do :; done"), statsLimits(10_000, 0, 0))

	ownAccount := func() time.Duration {
		fields := strings.Fields(burner.Sh("cat /proc/1/schedstat"))
		nanos, err := strconv.ParseInt(fields[0], 10, 64)
		require.NoError(t, err)
		return time.Duration(nanos)
	}
	cpu := func() *runtimeapi.CpuUsage { return statsOf(t, n.Client, burner).GetCpu() }
	start := cpu().GetUsageCoreNanoSeconds().GetValue()
	statsAwait(t, "CPU time", start+300e6, 1<<62, func() *runtimeapi.UInt64Value { return cpu().GetUsageCoreNanoSeconds() })
	statsAwait(t, "nano-cores", 70e6, 130e6, func() *runtimeapi.UInt64Value { return cpu().GetUsageNanoCores() })
	statsAwait(t, "idle nano-cores", 0, 20e6, func() *runtimeapi.UInt64Value { return statsOf(t, n.Client, idle).GetCpu().GetUsageNanoCores() })

	first := cpu()
	burnt := ownAccount()
	second := cpu()
	assert.Greater(t, second.GetTimestamp(), first.GetTimestamp())
	// The cgroup also paid for starting the container and the exec, so it brackets the process's own account.
	assert.GreaterOrEqual(t, second.GetUsageCoreNanoSeconds().GetValue(), uint64(burnt))
	assert.LessOrEqual(t, first.GetUsageCoreNanoSeconds().GetValue()-start, uint64(burnt+20*time.Millisecond))

	whole := statsOfPod(t, n.Client, pod)
	assert.GreaterOrEqual(t, whole.GetCpu().GetUsageCoreNanoSeconds().GetValue(), second.GetUsageCoreNanoSeconds().GetValue())
	assert.Positive(t, whole.GetCpu().GetUsageNanoCores().GetValue())
	assert.EqualValues(t, 2, whole.GetProcess().GetProcessCount().GetValue())
	assert.Len(t, whole.GetContainers(), 2)

	if testbed.CgroupV2() {
		// A throttled task is waiting for CPU.
		assert.Positive(t, second.GetPsi().GetSome().GetTotal())
		assert.Positive(t, whole.GetCpu().GetPsi().GetSome().GetTotal())
		assert.NotNil(t, statsOf(t, n.Client, burner).GetMemory().GetPsi().GetFull())
		assert.NotNil(t, statsOf(t, n.Client, burner).GetIo().GetPsi().GetFull())
		assert.NotNil(t, whole.GetIo().GetPsi().GetFull())
	} else {
		assert.Nil(t, second.GetPsi())
	}
}

func TestStatsAllocation(t *testing.T) {
	t.Parallel()
	n := testbed.Use(t)
	pod := n.RunPod()
	unlimited := pod.Start()
	c := pod.Start(testbed.Shell(statsHold64MiB), statsLimits(0, 256*statsMiB, 256*statsMiB))
	statsAwait(t, "RSS", 64*statsMiB, 72*statsMiB, func() *runtimeapi.UInt64Value { return statsOf(t, n.Client, c).GetMemory().GetRssBytes() })

	memory := statsOf(t, n.Client, c).GetMemory()
	workingSet := memory.GetWorkingSetBytes().GetValue()
	assert.InDelta(t, 72*statsMiB, workingSet, 8*statsMiB)
	assert.GreaterOrEqual(t, memory.GetUsageBytes().GetValue(), workingSet)
	assert.Equal(t, 256*statsMiB-workingSet, memory.GetAvailableBytes().GetValue())
	assert.Positive(t, memory.GetPageFaults().GetValue())
	assert.NotNil(t, memory.GetMajorPageFaults())

	other := statsOf(t, n.Client, unlimited).GetMemory()
	assert.Less(t, other.GetWorkingSetBytes().GetValue(), uint64(16*statsMiB))
	assert.Nil(t, other.GetAvailableBytes())
	assert.InDelta(t, 80*statsMiB, statsOfPod(t, n.Client, pod).GetMemory().GetWorkingSetBytes().GetValue(), 16*statsMiB)
}

func TestStatsPageCacheIsNotWorkingSet(t *testing.T) {
	t.Parallel()
	n := testbed.Use(t)
	c := n.RunPod().Start()
	c.Sh("dd if=/dev/zero of=/file bs=1M count=200 conv=fsync")
	statsAwait(t, "usage", 190*statsMiB, 240*statsMiB, func() *runtimeapi.UInt64Value { return statsOf(t, n.Client, c).GetMemory().GetUsageBytes() })
	statsAwait(t, "working set", 1, 32*statsMiB, func() *runtimeapi.UInt64Value { return statsOf(t, n.Client, c).GetMemory().GetWorkingSetBytes() })
	assert.Less(t, statsOf(t, n.Client, c).GetMemory().GetRssBytes().GetValue(), uint64(16*statsMiB))
}

func TestStatsSwap(t *testing.T) {
	t.Parallel()
	n := testbed.Use(t)
	// Where the node has swap, the allocation does not fit in the memory limit.
	memoryLimit, least, most := int64(128*statsMiB), uint64(0), uint64(0)
	if testbed.CgroupV2() && strings.Contains(n.MustRun("cat", "/proc/swaps"), "\n") {
		memoryLimit, least, most = 40*statsMiB, 24*statsMiB, 72*statsMiB
	}
	c := n.RunPod().Start(testbed.Shell(statsHold64MiB), statsLimits(0, memoryLimit, memoryLimit+128*statsMiB))
	if !testbed.CgroupV2() && n.Run("test", "-e", "/sys/fs/cgroup/memory/memory.memsw.limit_in_bytes").ExitCode != 0 {
		assert.Nil(t, statsOf(t, n.Client, c).GetSwap(), "this kernel does not account for swap")
		return
	}
	statsAwait(t, "swap", least, most, func() *runtimeapi.UInt64Value { return statsOf(t, n.Client, c).GetSwap().GetSwapUsageBytes() })
	swap := statsOf(t, n.Client, c).GetSwap()
	assert.Positive(t, swap.GetTimestamp())
	assert.Equal(t, 128*statsMiB-swap.GetSwapUsageBytes().GetValue(), swap.GetSwapAvailableBytes().GetValue())
}

// statsSink is a script that swallows what is sent to port 7000.
const statsSink = "exec nc -ll -p 7000 -e dd of=/dev/null"

// statsSendMiB sends a megabyte from the node to a pod's statsSink, and returns once it has arrived.
func statsSendMiB(t *testing.T, pod *testbed.Pod) {
	t.Helper()
	var conn net.Conn
	testbed.Eventually(t, "the pod listens", func() (err error) {
		conn, err = new(net.Dialer).DialContext(t.Context(), "tcp", net.JoinHostPort(pod.IP(), "7000"))
		return err
	})
	defer conn.Close()
	require.NoError(t, conn.SetDeadline(time.Now().Add(testbed.Patience)))
	_, err := conn.Write(make([]byte, statsMiB))
	require.NoError(t, err)
	require.NoError(t, conn.(*net.TCPConn).CloseWrite())
	_, err = io.Copy(io.Discard, conn)
	require.NoError(t, err)
}

func TestStatsMegabyteSent(t *testing.T) {
	t.Parallel()
	n := testbed.Use(t)
	pod, empty := n.RunPod(), n.RunPod()
	pod.Start(testbed.Shell(statsSink))
	before := statsOfPod(t, n.Client, pod).GetNetwork().GetDefaultInterface()
	statsSendMiB(t, pod)

	network := statsOfPod(t, n.Client, pod).GetNetwork()
	after := network.GetDefaultInterface()
	assert.Positive(t, network.GetTimestamp())
	assert.Equal(t, "eth0", after.GetName())
	// Headers add a little, and so may a retransmission.
	assert.InDelta(t, 1.25*statsMiB, after.GetRxBytes().GetValue()-before.GetRxBytes().GetValue(), 0.25*statsMiB)
	assert.InDelta(t, 0.1*statsMiB, after.GetTxBytes().GetValue()-before.GetTxBytes().GetValue(), 0.1*statsMiB-1)
	assert.NotNil(t, after.GetRxErrors())

	quiet := statsOfPod(t, n.Client, empty).GetNetwork().GetDefaultInterface()
	assert.Equal(t, "eth0", quiet.GetName(), "a pod with no container has counters too")
	assert.Less(t, quiet.GetRxBytes().GetValue(), uint64(statsMiB/4))
	assert.Nil(t, statsOfPod(t, n.Client, n.RunPod(testbed.HostNetwork)).GetNetwork())
}

func TestStatsPodsUnderOneCgroupParentAreToldApart(t *testing.T) {
	t.Parallel()
	n := testbed.Use(t)
	large := n.RunPod()
	small := n.RunPod(func(config *runtimeapi.PodSandboxConfig) {
		config.Linux.CgroupParent = large.Config.GetLinux().GetCgroupParent()
	})
	large.Start(testbed.Shell(statsHold64MiB))
	small.Start()
	workingSet := func(pod *testbed.Pod) *runtimeapi.UInt64Value {
		return statsOfPod(t, n.Client, pod).GetMemory().GetWorkingSetBytes()
	}
	statsAwait(t, "the large pod", 64*statsMiB, 112*statsMiB, func() *runtimeapi.UInt64Value { return workingSet(large) })
	statsAwait(t, "the small pod", 1, 16*statsMiB, func() *runtimeapi.UInt64Value { return workingSet(small) })
}
