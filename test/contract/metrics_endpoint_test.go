package contract

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// metricsEndpoint is the HTTP side of a server.
type metricsEndpoint struct {
	t       *testing.T
	address string
}

// metricsServers numbers their ports, which are below those that the kernel hands out.
var metricsServers atomic.Int32

// metricsServer runs a server of the test's own, so that its counters start from zero. The test
// must not be parallel: another server's pods would keep this one from being ready.
func metricsServer(t *testing.T, n *testbed.Node, flags ...string) (*testbed.Server, metricsEndpoint) {
	endpoint := metricsEndpoint{t, fmt.Sprintf("127.0.0.1:%d", 19400+metricsServers.Add(1))}
	return n.NewServer(append(flags, "--metrics-bind-addr="+endpoint.address)...), endpoint
}

func (e metricsEndpoint) get(path string) (int, string) {
	e.t.Helper()
	request, err := http.NewRequestWithContext(e.t.Context(), http.MethodGet, "http://"+e.address+path, http.NoBody)
	require.NoError(e.t, err)
	request.Close = true
	reply, err := http.DefaultClient.Do(request)
	require.NoError(e.t, err)
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	require.NoError(e.t, err)
	return reply.StatusCode, string(body)
}

// metricsSamples is one scrape, as Prometheus would store it.
type metricsSamples model.Vector

func (e metricsEndpoint) scrape(path string) metricsSamples {
	e.t.Helper()
	code, body := e.get(path)
	require.Equal(e.t, http.StatusOK, code, body)
	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(body))
	require.NoError(e.t, err)
	var samples metricsSamples
	for _, family := range families {
		vector, err := expfmt.ExtractSamples(&expfmt.DecodeOptions{}, family)
		require.NoError(e.t, err)
		samples = append(samples, vector...)
	}
	return samples
}

// sum adds the series of a name that have these labels, given as name and value. It is -1 if there is none.
func (s metricsSamples) sum(name string, labels ...string) float64 {
	labels = append(labels, model.MetricNameLabel, name)
	total := -1.0
	for _, sample := range s {
		matches := true
		for i := 0; i < len(labels); i += 2 {
			matches = matches && string(sample.Metric[model.LabelName(labels[i])]) == labels[i+1]
		}
		if matches {
			total = max(total, 0) + float64(sample.Value)
		}
	}
	return total
}

func (e metricsEndpoint) await(path string, least float64, name string, labels ...string) {
	e.t.Helper()
	testbed.Eventually(e.t, name, func() error {
		if got := e.scrape(path).sum(name, labels...); got < least {
			return fmt.Errorf("it is %v, below %v", got, least)
		}
		return nil
	})
}

func TestMetricsOfTheServer(t *testing.T) {
	n := testbed.Use(t)
	server, endpoint := metricsServer(t, n)
	pod := server.RunPod()
	talker := pod.Start(testbed.Image(n.Registry.Push("metrics:1", testbed.ImageSpec{}).Ref), testbed.Shell("echo hello; exec sleep 86400"))
	talker.WaitOutput("hello")
	glutton := pod.Start(testbed.Command("dd", "if=/dev/zero", "of=/dev/null", "bs=200M"), statsLimits(0, 32*statsMiB, 32*statsMiB))
	require.Equal(t, "OOMKilled", glutton.WaitExit().GetReason())
	_, err := server.Runtime.ContainerStats(t.Context(), &runtimeapi.ContainerStatsRequest{ContainerId: "absent"})
	require.Error(t, err)

	endpoint.await("/metrics", 1, "criserver_oom_kills_total")
	samples := endpoint.scrape("/metrics")
	assert.EqualValues(t, 2, samples.sum("criserver_requests_total", "method", "StartContainer", "code", "OK"))
	assert.EqualValues(t, 1, samples.sum("criserver_requests_total", "method", "ContainerStats", "code", "NotFound"))
	assert.EqualValues(t, 1, samples.sum("criserver_request_duration_seconds_count", "method", "RunPodSandbox"))
	assert.EqualValues(t, 1, samples.sum("criserver_pods", "state", "ready"))
	assert.EqualValues(t, 1, samples.sum("criserver_containers", "state", "running"))
	assert.EqualValues(t, 1, samples.sum("criserver_containers", "state", "exited"))
	assert.EqualValues(t, 1, samples.sum("criserver_oom_kills_total"))
	assert.EqualValues(t, 1, samples.sum("criserver_daemon_connected"))
	assert.EqualValues(t, 0, samples.sum("criserver_daemon_reconnects_total"))
	assert.EqualValues(t, 0, samples.sum("criserver_log_lost_bytes_total"))
	assert.EqualValues(t, len(n.MustRun("cat", talker.LogPath()))+1, samples.sum("criserver_log_written_bytes_total"))
	for _, latency := range []string{"daemon_request", "cni", "image_pull"} {
		assert.Positive(t, samples.sum("criserver_"+latency+"_duration_seconds_sum", "result", "success"), latency)
	}
	assert.GreaterOrEqual(t, samples.sum("criserver_disk_usage_staleness_seconds"), 0.0)

	_, body := endpoint.get("/metrics")
	problems, err := promlint.New(strings.NewReader(body)).Lint()
	require.NoError(t, err)
	assert.Empty(t, problems)
	for _, unbounded := range []string{pod.ID[:12], talker.ID[:12], pod.Config.GetMetadata().GetName(), testbed.RegistryHost} {
		assert.NotContains(t, body, unbounded)
	}
}

func TestMetricsAndProbesFollowTheDaemon(t *testing.T) {
	n := testbed.Use(t)
	_, endpoint := metricsServer(t, n)
	awaitReadiness := func(want int) {
		testbed.Eventually(t, "/readyz", func() error {
			code, body := endpoint.get("/readyz")
			connected := endpoint.scrape("/metrics").sum("criserver_daemon_connected")
			if code != want || (connected == 1) != (want == http.StatusOK) {
				return fmt.Errorf("it says %d %s, and connected is %v", code, body, connected)
			}
			return nil
		})
		code, _ := endpoint.get("/healthz")
		assert.Equal(t, http.StatusOK, code)
	}
	awaitReadiness(http.StatusOK)
	n.Daemon.Stop()
	awaitReadiness(http.StatusServiceUnavailable)
	n.Daemon.Start()
	awaitReadiness(http.StatusOK)
	assert.EqualValues(t, 1, endpoint.scrape("/metrics").sum("criserver_daemon_reconnects_total"))
}

func TestMetricsUnderCadvisorNames(t *testing.T) {
	const path, odd = "/metrics/cadvisor", "a\"b\\c\nd}, é"
	n := testbed.Use(t)
	server, endpoint := metricsServer(t, n)
	pod := server.RunPod(func(config *runtimeapi.PodSandboxConfig) {
		config.Metadata.Name, config.Metadata.Namespace = "pod "+odd, "namespace "+odd
	})
	c := pod.Start(testbed.Shell("dd if=/dev/zero of=/file bs=1M count=5; "+statsHold64MiB+" & "+statsSink),
		statsLimits(50_000, 256*statsMiB, 256*statsMiB),
		func(config *runtimeapi.ContainerConfig) { config.Metadata.Name = "container " + odd })
	statsSendMiB(t, pod)

	ofPod := []string{"namespace", "namespace " + odd, "pod", "pod " + odd, "container", ""}
	ofContainer := []string{"namespace", "namespace " + odd, "pod", "pod " + odd, "container", "container " + odd, "image", testbed.BusyboxImage, "name", c.ID}
	endpoint.await(path, 5*statsMiB, "container_fs_usage_bytes", ofContainer...)
	endpoint.await(path, 64*statsMiB, "container_memory_rss", ofContainer...)
	endpoint.await(path, 1, "container_sockets", ofContainer...)

	cpuBefore := statsOf(t, server.Client, c).GetCpu().GetUsageCoreNanoSeconds().GetValue()
	samples := endpoint.scrape(path)
	cpuAfter := statsOf(t, server.Client, c).GetCpu().GetUsageCoreNanoSeconds().GetValue()
	assert.InDelta(t, float64(cpuBefore+cpuAfter)/2e9, samples.sum("container_cpu_usage_seconds_total", ofContainer...), float64(cpuAfter-cpuBefore)/2e9+1e-6)
	assert.InDelta(t, 76*statsMiB, samples.sum("container_memory_working_set_bytes", ofContainer...), 12*statsMiB)
	assert.GreaterOrEqual(t, samples.sum("container_memory_working_set_bytes", ofPod...), 64.0*statsMiB)
	assert.InDelta(t, 1.25*statsMiB, samples.sum("container_network_receive_bytes_total", append(ofPod, "interface", "eth0")...), 0.25*statsMiB)
	assert.InDelta(t, time.Unix(0, c.Status().GetStartedAt()).Unix(), samples.sum("container_start_time_seconds", ofContainer...), 1)
	assert.GreaterOrEqual(t, samples.sum("container_processes", ofContainer...), 3.0)
	assert.Greater(t, samples.sum("container_fs_limit_bytes", ofContainer...), samples.sum("container_fs_usage_bytes", ofContainer...))
	for name, want := range map[string]float64{
		"container_spec_cpu_period": 100_000, "container_spec_cpu_quota": 50_000, "container_spec_cpu_shares": 1024,
		"container_spec_memory_limit_bytes": 256 * statsMiB, "container_oom_events_total": 0,
	} {
		assert.Equal(t, want, samples.sum(name, ofContainer...), name)
	}
	assert.Equal(t, testbed.CgroupV2(), samples.sum("container_pressure_cpu_waiting_seconds_total", ofContainer...) >= 0)

	c.Stop(0)
	assert.EqualValues(t, -1, endpoint.scrape(path).sum("container_last_seen", ofContainer...))
}
