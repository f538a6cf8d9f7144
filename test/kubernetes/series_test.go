package kubernetes

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

// measured writes to the disk, because the kernel has block I/O figures only for a cgroup that has done some.
const measured = `
containers:
- name: main
  image: BUSYBOX
  command: [sh, -c, "dd if=/dev/zero of=/data/file bs=64k count=4 conv=fsync; echo up; exec sleep 86400"]
  volumeMounts: [{name: data, mountPath: /data}]
  resources: %s
volumes: [{name: data, emptyDir: {}}]
%s`

// measuredPods differ in when and where they get their pause container.
var measuredPods = map[string]string{
	"series-plain":   fmt.Sprintf(measured, "{}", ""),
	"series-limited": fmt.Sprintf(measured, "{limits: {cpu: 500m, memory: 64Mi}}", ""),
	"series-host":    fmt.Sprintf(measured, "{}", "hostNetwork: true"),
	"series-shared":  fmt.Sprintf(measured, "{}", "shareProcessNamespace: true"),
}

// soonerVolumeStats spares a wait of a minute. It does not change which series there are.
const soonerVolumeStats = "volumeStatsAggPeriod: 3s\n"

// A seriesSet names what kubelet reports of the measured pods, without what differs from run to run.
type seriesSet map[string]bool

// testSeries runs the same pods under a default kubelet, on containerd's plugin and then on the server.
func testSeries(t *testing.T, plane *controlPlane) {
	testbed.OnlyOn(t, testbed.Containerd, "kubelet's cAdvisor does not recognise Docker's containers")
	var plugins seriesSet
	require.True(t, t.Run("Plugin", func(t *testing.T) {
		c := plane.use(t)
		c.Containerd.Reconfigure(testbed.DaemonConfig{CRIPlugin: true})
		c.Connect(testbed.ContainerdSocket).WaitReady()
		endpoint := "unix://" + testbed.ContainerdSocket
		t.Cleanup(func() { c.MustRun("crictl", "--runtime-endpoint="+endpoint, "--timeout=2m", "rmp", "--all", "--force") })
		plane.StartKubelet(t, soonerVolumeStats, "--housekeeping-interval=5s", "--container-runtime-endpoint="+endpoint)
		plugins = c.waitSeries(slowestSeries())
		t.Logf("the plugin has %d series", len(plugins))
	}))
	t.Run("Server", func(t *testing.T) {
		require.NotEmpty(t, plugins, "run the plugin's turn too")
		plane.StartKubelet(t, soonerVolumeStats, "--housekeeping-interval=5s")
		plane.use(t).waitSeries(plugins)
	})
}

// slowestSeries are the last that each source comes to have, so a set that holds them is whole.
func slowestSeries() seriesSet {
	all := seriesSet{}
	for pod := range measuredPods {
		for _, series := range []string{
			"summary .cpu.usageNanoCores", "summary .containers.cpu.usageNanoCores", "summary .containers.rootfs.usedBytes",
			"summary .network.interfaces.rxBytes", "summary .volume.usedBytes", "summary .process_stats.process_count",
			"resource pod_cpu_usage_seconds_total{namespace,pod}",
			"resource container_memory_working_set_bytes{container=main,namespace,pod}",
			"cadvisor container_cpu_usage_seconds_total{container=main,cpu,id,image=" + testbed.BusyboxImage + ",name,namespace,pod}",
			"cadvisor container_network_receive_bytes_total{id,image=" + testbed.PauseImage + ",interface,name,namespace,pod}",
		} {
			all[pod+" "+series] = true
		}
	}
	return all
}

// waitSeries runs the measured pods until kubelet has all of the wanted series at once, and returns all that it has then.
func (c *cluster) waitSeries(wanted seriesSet) (found seriesSet) {
	for name, spec := range measuredPods {
		c.createPod(name, spec)
	}
	// One request lets kubelet stop them side by side.
	defer c.kubectl(append([]string{"delete", "pod", "--grace-period=1", "--wait=false"}, slices.Collect(maps.Keys(measuredPods))...)...)
	for name := range measuredPods {
		c.waitLog(name, "main", "up")
	}
	testbed.Eventually(c.t, "every series", func() error {
		found = seriesSet{}
		if err := errors.Join(c.addSummary(found), c.addMetrics(found, "resource"), c.addMetrics(found, "cadvisor")); err != nil {
			return err
		}
		missing := slices.DeleteFunc(slices.Sorted(maps.Keys(wanted)), func(series string) bool { return found[series] })
		if len(missing) > 0 {
			return fmt.Errorf("kubelet lacks:\n%s", strings.Join(missing, "\n"))
		}
		return nil
	})
	return found
}

// addMetrics names a series by its metric and its labels that have a value. Those of container and image
// are kept: they tell a container's series from its sandbox's and its pod's, and dashboards select by them.
func (c *cluster) addMetrics(to seriesSet, source string) error {
	body, err := c.plane.Fetch(c.t.Context(), apiServer+nodePath+"/proxy/metrics/"+source)
	if err != nil {
		return err
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(body))
	for name, family := range families {
		for _, metric := range family.GetMetric() {
			values := map[string]string{}
			var labels []string
			for _, pair := range metric.GetLabel() {
				label, value := pair.GetName(), pair.GetValue()
				values[label] = value
				if label == "container" || label == "image" {
					label += "=" + value
				}
				if value != "" {
					labels = append(labels, label)
				}
			}
			// A pause process does I/O only if its program is not in the page cache.
			byChance := values["device"] != "" && values["image"] == testbed.PauseImage
			if measuredPods[values["pod"]] != "" && !byChance {
				slices.Sort(labels)
				to[fmt.Sprintf("%s %s %s{%s}", values["pod"], source, name, strings.Join(labels, ","))] = true
			}
		}
	}
	return err
}

// addSummary names each figure by its path in the pod's JSON.
func (c *cluster) addSummary(to seriesSet) error {
	body, err := c.plane.Fetch(c.t.Context(), apiServer+nodePath+"/proxy/stats/summary")
	if err != nil {
		return err
	}
	var summary struct{ Pods []json.RawMessage }
	if err := json.Unmarshal(body, &summary); err != nil {
		return err
	}
	for _, raw := range summary.Pods {
		var pod podSummary
		if err := json.Unmarshal(raw, &pod); err != nil {
			return err
		}
		if measuredPods[pod.PodRef.Name] != "" {
			to.addPaths(pod.PodRef.Name+" summary ", raw)
		}
	}
	return nil
}

func (s seriesSet) addPaths(path string, value json.RawMessage) {
	var fields map[string]json.RawMessage
	var items []json.RawMessage
	switch {
	case json.Unmarshal(value, &fields) == nil:
		for name, field := range fields {
			s.addPaths(path+"."+name, field)
		}
	case json.Unmarshal(value, &items) == nil:
		for _, item := range items {
			s.addPaths(path, item)
		}
	default:
		s[path] = true
	}
}
