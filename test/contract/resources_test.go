package contract

import (
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

type linuxResources = runtimeapi.LinuxContainerResources

// kubeletResources is what kubelet sends for a container with limits, and no swap.
func kubeletResources(mebibytes, quota, shares int64) *linuxResources {
	return &linuxResources{MemoryLimitInBytes: mebibytes << 20, MemorySwapLimitInBytes: mebibytes << 20, CpuPeriod: 100000, CpuQuota: quota, CpuShares: shares}
}

func resizeError(t *testing.T, n *testbed.Node, c *testbed.Container, resources *linuxResources) error {
	_, err := n.Runtime.UpdateContainerResources(t.Context(), &runtimeapi.UpdateContainerResourcesRequest{ContainerId: c.ID, Linux: resources})
	return err
}

// cpuWeights converts shares in the two ways that OCI runtimes do: the older is linear, the newer quadratic in the logarithm.
func cpuWeights(shares int64) []string {
	log := math.Log2(float64(shares))
	quadratic := math.Pow(10, (log*log+125*log)/612-7.0/34)
	return []string{fmt.Sprint(1 + (shares-2)*9999/262142), fmt.Sprint(math.Floor(quadratic)), fmt.Sprint(math.Ceil(quadratic))}
}

// assertLimits checks that the kernel and the status both have the wanted CPU and memory.
func assertLimits(t *testing.T, c *testbed.Container, pid int, want *linuxResources) {
	t.Helper()
	summary := func(r *linuxResources) string {
		return fmt.Sprint(r.GetMemoryLimitInBytes(), r.GetCpuQuota(), r.GetCpuPeriod(), r.GetCpuShares())
	}
	assert.Equal(t, summary(want), summary(c.Status().GetResources().GetLinux()), "the status")
	if testbed.CgroupV2() {
		assert.Equal(t, fmt.Sprint(want.GetMemoryLimitInBytes()), cgroupSetting(t, pid, "memory.max"))
		assert.Equal(t, fmt.Sprint(want.GetCpuQuota(), want.GetCpuPeriod()), cgroupSetting(t, pid, "cpu.max"))
		assert.Contains(t, cpuWeights(want.GetCpuShares()), cgroupSetting(t, pid, "cpu.weight"))
		return
	}
	var files []string
	for _, name := range []string{"memory.limit_in_bytes", "cpu.cfs_quota_us", "cpu.cfs_period_us", "cpu.shares"} {
		files = append(files, cgroupSetting(t, pid, name))
	}
	assert.Equal(t, summary(want), strings.Join(files, " "), "the cgroup")
}

func TestResourcesAreResizedInPlaceAndOutliveARestart(t *testing.T) {
	n := testbed.Use(t)
	initial, up, down := kubeletResources(64, 50000, 512), kubeletResources(256, 150000, 2048), kubeletResources(32, 20000, 128)
	c := n.RunPod().Start(withResources(initial))
	pid := mainProcess(t, n, c)
	assertLimits(t, c, pid, initial)

	require.NoError(t, resizeError(t, n, c, up))
	assertLimits(t, c, pid, up)
	n.Server.Restart()
	assertLimits(t, c, pid, up)
	require.NoError(t, resizeError(t, n, c, down))
	assertLimits(t, c, pid, down)

	// No node has this CPU. The rest of the update is sound, and must not stay.
	impossible := proto.CloneOf(up)
	impossible.CpusetCpus = "8000"
	require.Error(t, resizeError(t, n, c, impossible))
	assertLimits(t, c, pid, down)
	n.Server.Restart()
	assertLimits(t, c, pid, down)
	assert.Empty(t, c.Status().GetResources().GetLinux().GetCpusetCpus())
	assert.Equal(t, pid, mainProcess(t, n, c))

	c.Stop(0)
	assertRefusal(t, resizeError(t, n, c, up), codes.FailedPrecondition, "not running")
}

func TestResourcesUpdateChangesOnlyWhatItNames(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	want := kubeletResources(64, 50000, 512)
	c := pod.Create(withResources(want), withResources(&linuxResources{CpusetMems: "0"}))

	// kubelet's CPU manager sends a cpuset alone, and may do so before the start.
	require.NoError(t, resizeError(t, n, c, &linuxResources{CpusetCpus: "0"}))
	c.Start()
	pid := mainProcess(t, n, c)
	assertLimits(t, c, pid, want)
	assertProcessAndExec(t, n, c, map[string]string{"Cpus_allowed_list": "0"})
	assert.Equal(t, "0", cgroupSetting(t, pid, "cpuset.mems"))

	want.MemoryLimitInBytes = 128 << 20
	require.NoError(t, resizeError(t, n, c, &linuxResources{MemoryLimitInBytes: want.GetMemoryLimitInBytes()}))
	assertLimits(t, c, pid, want)
	assert.Equal(t, "0", cgroupSetting(t, pid, "cpuset.cpus"))

	all := procStatus(trimmedFile(t, "/proc/self/status"))["Cpus_allowed_list"]
	require.NoError(t, resizeError(t, n, c, &linuxResources{CpusetCpus: all, CpuQuota: -1}))
	assert.Equal(t, all, cgroupSetting(t, pid, "cpuset.cpus"))
	assert.Equal(t, all, c.Status().GetResources().GetLinux().GetCpusetCpus())
	if testbed.CgroupV2() {
		assert.Equal(t, "max 100000", cgroupSetting(t, pid, "cpu.max"))
	} else {
		assert.Equal(t, "-1", cgroupSetting(t, pid, "cpu.cfs_quota_us"))
	}
	c.Sh("echo the devices are still allowed >/dev/null")

	// A best-effort container gains its first limits.
	unlimited := pod.Start()
	require.NoError(t, resizeError(t, n, unlimited, kubeletResources(48, 30000, 256)))
	assertLimits(t, unlimited, mainProcess(t, n, unlimited), kubeletResources(48, 30000, 256))
}

// Docker's API takes no limit below 6 MiB.
func TestResourcesSmallMemoryLimit(t *testing.T) {
	n := useInParallel(t)
	// runc itself needs about 4 MiB to start a container, so this one gets all the room that the test allows.
	first := kubeletResources(6, 50000, 512)
	first.MemoryLimitInBytes -= 64 << 10
	first.MemorySwapLimitInBytes = first.GetMemoryLimitInBytes()
	c := n.RunPod().Start(withResources(first))
	pid := mainProcess(t, n, c)
	assertLimits(t, c, pid, first)
	for _, next := range []*linuxResources{kubeletResources(5, 60000, 256), kubeletResources(64, 60000, 256), kubeletResources(5, 50000, 512)} {
		require.NoError(t, resizeError(t, n, c, next))
		assertLimits(t, c, pid, next)
	}
}

func TestResourcesMemoryLimitIsLiftedOrRefused(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	c := pod.Start(withResources(kubeletResources(64, 50000, 512)))
	pid := mainProcess(t, n, c)
	if !testbed.IsDocker() {
		require.NoError(t, resizeError(t, n, c, &linuxResources{MemoryLimitInBytes: -1}))
		c.Sh("dd if=/dev/zero of=/dev/null bs=80M count=1")
		return
	}
	assertRefusal(t, resizeError(t, n, c, &linuxResources{MemoryLimitInBytes: -1}), codes.Unimplemented, "memory_limit_in_bytes")
	assertLimits(t, c, pid, kubeletResources(64, 50000, 512))
}

func TestResourcesSwap(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	const memory, allowance = 64 << 20, 32 << 20
	swapping := &linuxResources{MemoryLimitInBytes: memory, MemorySwapLimitInBytes: memory + allowance}
	// cgroup v1 counts memory and swap together, as CRI does.
	file, base := "memory.memsw.limit_in_bytes", memory
	if testbed.CgroupV2() {
		file, base = "memory.swap.max", 0
	}

	c := pod.Start(withResources(&linuxResources{MemoryLimitInBytes: memory}))
	pid := mainProcess(t, n, c)
	_, v1 := os.Stat("/sys/fs/cgroup/memory/" + file)
	if _, v2 := os.Stat("/sys/fs/cgroup" + controllerPath(t, pid, "memory") + "/" + file); v1 != nil && v2 != nil {
		assertRefusal(t, createError(pod, withResources(swapping)), codes.Unimplemented, "memory_swap_limit_in_bytes")
		return
	}
	assert.Equal(t, fmt.Sprint(base), cgroupSetting(t, pid, file), "a container gets no swap unless it asks")

	require.NoError(t, resizeError(t, n, c, swapping))
	for _, c := range []*testbed.Container{c, pod.Start(withResources(swapping))} {
		assert.Equal(t, fmt.Sprint(base+allowance), cgroupSetting(t, mainProcess(t, n, c), file))
		assert.EqualValues(t, memory+allowance, c.Status().GetResources().GetLinux().GetMemorySwapLimitInBytes())
	}
}

func TestResourcesHugePages(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	pages := func(bytes uint64) *linuxResources {
		return &linuxResources{HugepageLimits: []*runtimeapi.HugepageLimit{{PageSize: "2MB", Limit: bytes}}}
	}
	asking := func(config *runtimeapi.ContainerConfig) {
		config.Linux.Resources.HugepageLimits = pages(4 << 20).GetHugepageLimits()
	}
	// kubelet sends a limit of zero for every ordinary container.
	ordinary := pod.Start()

	_, err := os.Stat("/sys/fs/cgroup/hugetlb")
	file, offered := "hugetlb.2MB.limit_in_bytes", err == nil
	if testbed.CgroupV2() {
		file, offered = "hugetlb.2MB.max", slices.Contains(strings.Fields(trimmedFile(t, "/sys/fs/cgroup/cgroup.controllers")), "hugetlb")
	}
	if !offered {
		assertRefusal(t, createError(pod, asking), codes.Unimplemented, "hugepage_limits")
		assertRefusal(t, resizeError(t, n, ordinary, pages(4<<20)), codes.Unimplemented, "hugepage_limits")
		assert.NoError(t, resizeError(t, n, ordinary, pages(0)))
		return
	}
	assert.Equal(t, "0", cgroupSetting(t, mainProcess(t, n, ordinary), file))
	c := pod.Start(asking)
	pid := mainProcess(t, n, c)
	assert.Equal(t, fmt.Sprint(4<<20), cgroupSetting(t, pid, file))
	require.NoError(t, resizeError(t, n, c, pages(8<<20)))
	assert.Equal(t, fmt.Sprint(8<<20), cgroupSetting(t, pid, file))
	assertSameMessage(t, pages(8<<20), &linuxResources{HugepageLimits: c.Status().GetResources().GetLinux().GetHugepageLimits()})
}

func TestResourcesUnified(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	high := func(bytes int) *linuxResources {
		return &linuxResources{Unified: map[string]string{"memory.high": strconv.Itoa(bytes)}}
	}
	// kubelet sends this key for every ordinary container.
	grouped := withResources(&linuxResources{Unified: map[string]string{"memory.oom.group": "1"}})
	if !testbed.CgroupV2() {
		assertRefusal(t, createError(pod, withResources(high(32<<20))), codes.Unimplemented, "unified", "memory.high", "cgroup v2")
		assertRefusal(t, resizeError(t, n, pod.Start(grouped), high(32<<20)), codes.Unimplemented, "unified", "memory.high")
		return
	}
	c := pod.Start(grouped, withResources(high(32<<20)))
	pid := mainProcess(t, n, c)
	assert.Equal(t, fmt.Sprint(32<<20), cgroupSetting(t, pid, "memory.high"))
	require.NoError(t, resizeError(t, n, c, high(48<<20)))
	require.NoError(t, resizeError(t, n, c, kubeletResources(64, 50000, 512)))
	want := map[string]string{"memory.high": fmt.Sprint(48 << 20), "memory.oom.group": "1"}
	assert.Equal(t, want, c.Status().GetResources().GetLinux().GetUnified())
	for file, value := range want {
		assert.Equal(t, value, cgroupSetting(t, pid, file))
	}
	_, err := pod.TryStart(withResources(&linuxResources{Unified: map[string]string{"memory.no_such_file": "1"}}))
	assert.ErrorContains(t, err, "memory.no_such_file")
}

func TestResourcesOOMScore(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod(testbed.PodPID(runtimeapi.NamespaceMode_POD))
	// Without CAP_SYS_RESOURCE no process can go below its parent, and a guaranteed pod must still run.
	least := int64(-1000)
	if nodeCapabilities(t)&(1<<unix.CAP_SYS_RESOURCE) == 0 {
		var err error
		least, err = strconv.ParseInt(trimmedFile(t, procPath(n.Server.Pid(), "oom_score_adj")), 10, 64)
		require.NoError(t, err)
	}
	assert.Equal(t, fmt.Sprint(max(-998, least)), trimmedFile(t, procPath(verbosePod(t, pod, n.Client).PID, "oom_score_adj")), "the pause process")

	assertScore := func(c *testbed.Container, want int64) {
		t.Helper()
		assert.Equal(t, fmt.Sprint(want), trimmedFile(t, procPath(mainProcess(t, n, c), "oom_score_adj")))
		assert.Equal(t, want, c.Status().GetResources().GetLinux().GetOomScoreAdj())
	}
	for _, score := range []int64{-997, 500} {
		c := pod.Start(withResources(&linuxResources{OomScoreAdj: score}))
		assertScore(c, max(score, least))
		assert.Equal(t, fmt.Sprintln(max(score, least)), c.Sh("cat /proc/self/oom_score_adj"), "an exec")
		require.NoError(t, resizeError(t, n, c, &linuxResources{OomScoreAdj: 900}))
		assertScore(c, 900)
	}

	early := pod.Create(withResources(&linuxResources{OomScoreAdj: 500}))
	require.NoError(t, resizeError(t, n, early, &linuxResources{OomScoreAdj: 900}))
	early.Start()
	assertScore(early, 900)
}

func TestResourcesOfAPodOutliveARestart(t *testing.T) {
	n := testbed.Use(t)
	pod := n.RunPod(withPodLinux(&runtimeapi.LinuxPodSandboxConfig{Resources: kubeletResources(64, 50000, 512)}))
	update := &runtimeapi.UpdatePodSandboxResourcesRequest{PodSandboxId: pod.ID, Resources: kubeletResources(128, 70000, 1024), Overhead: kubeletResources(8, 1000, 2)}
	_, err := n.Runtime.UpdatePodSandboxResources(t.Context(), update)
	require.NoError(t, err)
	n.Server.Restart()
	recorded := verbosePod(t, pod, n.Client).Config.GetLinux()
	assertSameMessage(t, update.GetResources(), recorded.GetResources())
	assertSameMessage(t, update.GetOverhead(), recorded.GetOverhead())

	pod.Stop()
	_, err = n.Runtime.UpdatePodSandboxResources(t.Context(), update)
	assertRefusal(t, err, codes.FailedPrecondition, pod.ID)
}
