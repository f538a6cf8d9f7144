package stats

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestCPURateDoesNotDependOnCallers(t *testing.T) {
	for _, every := range []time.Duration{time.Millisecond, time.Second, 10 * time.Second} {
		var meter cpuMeter
		start := time.Now()
		_, known := meter.observe(start, 0)
		require.False(t, known)
		var rate uint64
		// It is idle for a minute, then uses half a core for a minute.
		for at := every; at <= 2*time.Minute; at += every {
			rate, _ = meter.observe(start.Add(at), uint64(max(at-time.Minute, 0)/2))
		}
		assert.InDelta(t, 500_000_000, rate, 10, every)
	}
}

func TestUnknownObjectsHaveWhatKubeletDereferences(t *testing.T) {
	c := New(Options{})
	c.Track("reused", os.Getpid(), "")
	pod := Pod{
		Status: &runtimeapi.PodSandboxStatus{Id: "pod"}, NetNS: t.TempDir() + "/unpinned",
		Containers: []Container{{Status: &runtimeapi.ContainerStatus{Id: "reused"}}},
	}
	stats := c.Pod(pod)
	assert.NotNil(t, stats.GetAttributes().GetMetadata())
	assert.Nil(t, stats.GetLinux().GetNetwork())
	container := stats.GetLinux().GetContainers()[0]
	assert.NotNil(t, container.GetAttributes().GetMetadata())
	assert.NotNil(t, container.GetWritableLayer().GetUsedBytes())
	assert.Nil(t, container.GetCpu(), "a process outside the container was measured")
	assert.Empty(t, c.PodMetrics(pod).GetContainerMetrics())
}

func TestOnlyAPodsOwnCgroupStandsForIt(t *testing.T) {
	for parent, want := range map[string]bool{
		"/kubepods/burstable/pod12-ab":               true,
		"/kubepods.slice/kubepods-pod12_ab.slice":    true,
		"/kubepods/burstable/pod12-abc":              false,
		"/kubepods.slice/kubepods-besteffort.slice/": false,
		"": false,
	} {
		pod := Pod{Cgroup: parent, Status: &runtimeapi.PodSandboxStatus{Metadata: &runtimeapi.PodSandboxMetadata{Uid: "12-ab"}}}
		_, own := pod.ownGroup()
		assert.Equal(t, want, own, parent)
		pod.Status.State = runtimeapi.PodSandboxState_SANDBOX_NOTREADY
		_, own = pod.ownGroup()
		assert.False(t, own, parent)
	}
}

const netDev = `Inter-|   Receive                                                |  Transmit
 face |bytes    packets errs drop fifo frame compressed multicast|bytes    packets errs drop fifo colls carrier compressed
    lo:       9       9    0    0    0     0          0         0        9       9    0    0    0     0       0          0
  net1:       0       0    0    0    0     0          0         0        0       0    0    0    0     0       0          0
  eth0:12345678901    2    3    4    0     0          0         0        5       6    7    8    0     0       0          0
`

func interfacesOf(t *testing.T, table string) ([]netInterface, error) {
	dir := t.TempDir()
	require.NoError(t, os.Mkdir(dir+"/net", 0o700))
	require.NoError(t, os.WriteFile(dir+"/net/dev", []byte(table), 0o600))
	return readInterfaces(dir)
}

func TestInterfaces(t *testing.T) {
	interfaces, err := interfacesOf(t, netDev)
	require.NoError(t, err)
	assert.Equal(t, []netInterface{{"eth0", traffic{12345678901, 2, 3, 4}, traffic{5, 6, 7, 8}}, {name: "net1"}}, interfaces)
	usage := networkUsage(interfaces)
	assert.Equal(t, "eth0", usage.GetDefaultInterface().GetName())
	require.Len(t, usage.GetInterfaces(), 1)
	assert.Equal(t, "net1", usage.GetInterfaces()[0].GetName())
}

// FuzzInterfaceName varies the one part of net/dev that a pod controls.
func FuzzInterfaceName(f *testing.F) {
	f.Add("eth\xff")
	f.Add("\u2003")
	f.Fuzz(func(t *testing.T, name string) {
		// The kernel refuses these two in a name.
		name = strings.NewReplacer(":", "", "\n", "").Replace(name)
		interfaces, _ := interfacesOf(t, netDev+name+":"+strings.Repeat(" 0", 16)+"\n")
		require.GreaterOrEqual(t, len(interfaces), 2)
		for _, i := range interfaces {
			require.True(t, utf8.ValidString(i.name))
		}
	})
}

func TestDescriptorCount(t *testing.T) {
	count := func() (uint64, uint64) { return new(descriptorCount).get([]int{os.Getpid()}) }
	runtime.GC()
	count()
	files, sockets := count()
	for n := range 3 {
		file, err := os.Create(fmt.Sprint(t.TempDir(), "/socket:", n))
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, file.Close()) })
	}
	moreFiles, sameSockets := count()
	assert.Equal(t, files+3, moreFiles)
	assert.Equal(t, sockets, sameSockets)
}
