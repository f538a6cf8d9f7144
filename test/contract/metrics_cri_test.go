package contract

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func TestMetricsOverCRIMatchTheirDescriptors(t *testing.T) {
	t.Parallel()
	n := testbed.Use(t)
	pod := n.RunPod()
	c := pod.Start(testbed.Shell(statsSink), statsLimits(50_000, 256*statsMiB, 256*statsMiB), testbed.Mount(t.TempDir(), "/volume"))
	// A sync of the writable layer need not reach the disk.
	c.Sh("dd if=/dev/zero of=/volume/file bs=1M count=1 conv=fsync")
	statsSendMiB(t, pod)

	described, err := n.Runtime.ListMetricDescriptors(t.Context(), &runtimeapi.ListMetricDescriptorsRequest{})
	require.NoError(t, err)
	keys := map[string][]string{}
	for _, descriptor := range described.GetDescriptors() {
		keys[descriptor.GetName()] = descriptor.GetLabelKeys()
	}
	isOurs := func(m *runtimeapi.PodSandboxMetrics) bool { return m.GetPodSandboxId() == pod.ID }
	stream, err := n.Runtime.StreamPodSandboxMetrics(t.Context(), &runtimeapi.StreamPodSandboxMetricsRequest{})
	require.NoError(t, err)
	assert.True(t, slices.ContainsFunc(statsReceive(t, stream, (*runtimeapi.StreamPodSandboxMetricsResponse).GetPodSandboxMetrics), isOurs))
	list, err := n.Runtime.ListPodSandboxMetrics(t.Context(), &runtimeapi.ListPodSandboxMetricsRequest{})
	require.NoError(t, err)
	i := slices.IndexFunc(list.GetPodMetrics(), isOurs)
	require.GreaterOrEqual(t, i, 0)
	ours := list.GetPodMetrics()[i]
	require.Len(t, ours.GetContainerMetrics(), 1)
	assert.Equal(t, c.ID, ours.GetContainerMetrics()[0].GetContainerId())

	values := map[string]uint64{}
	check := func(metrics []*runtimeapi.Metric, container, image string) {
		for _, metric := range metrics {
			name := metric.GetName()
			require.Len(t, metric.GetLabelValues(), len(keys[name]), name)
			for key, want := range map[string]string{"pod": pod.Config.GetMetadata().GetName(), "namespace": "default", "container": container, "image": image} {
				assert.Equal(t, want, metric.GetLabelValues()[slices.Index(keys[name], key)], name)
			}
			require.NotNil(t, metric.GetValue(), "kubelet dereferences the value of %s", name)
			values[name] = max(values[name], metric.GetValue().GetValue())
		}
	}
	check(ours.GetMetrics(), "", "")
	check(ours.GetContainerMetrics()[0].GetMetrics(), c.Config.GetMetadata().GetName(), testbed.BusyboxImage)
	assert.InDelta(t, 1.25*statsMiB, values["container_network_receive_bytes_total"], 0.25*statsMiB)
	assert.EqualValues(t, 256*statsMiB, values["container_spec_memory_limit_bytes"])

	for name := range keys {
		// cgroup v1 accounts block traffic only on some kernels and devices.
		blockTraffic := strings.Contains(name, "blkio") || strings.Contains(name, "_reads_") || strings.Contains(name, "_writes_")
		if testbed.CgroupV2() || !blockTraffic {
			assert.Contains(t, values, name, "it is advertised but not emitted")
		}
	}
}
