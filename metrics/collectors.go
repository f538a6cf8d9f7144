package metrics

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/host/stats"
)

var (
	podsDesc       = prometheus.NewDesc(prefix+"pods", "Pod sandboxes, by state.", []string{"state"}, nil)
	containersDesc = prometheus.NewDesc(prefix+"containers", "Containers, by state.", []string{"state"}, nil)
	stalestDesc    = prometheus.NewDesc(prefix+"disk_usage_staleness_seconds",
		"The longest that a writable layer which may have changed has gone without a new count.", nil, nil)
)

// nodeCollector reports what the server holds.
type nodeCollector struct{ Sources }

func (nodeCollector) Describe(descs chan<- *prometheus.Desc) {
	descs <- podsDesc
	descs <- containersDesc
	descs <- stalestDesc
}

func (c nodeCollector) Collect(metrics chan<- prometheus.Metric) {
	pods, containers := map[int32]int{}, map[int32]int{}
	for _, pod := range c.Pods() {
		pods[int32(pod.Status.GetState())]++
		for _, container := range pod.Containers {
			containers[int32(container.Status.GetState())]++
		}
	}
	byState := func(desc *prometheus.Desc, names map[int32]string, counts map[int32]int) {
		for state, name := range names {
			_, name, _ = strings.Cut(name, "_")
			metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(counts[state]), strings.ToLower(name))
		}
	}
	byState(podsDesc, runtimeapi.PodSandboxState_name, pods)
	byState(containersDesc, runtimeapi.ContainerState_name, containers)
	metrics <- prometheus.MustNewConstMetric(stalestDesc, prometheus.GaugeValue, c.Stats.StalestAge().Seconds())
}

// cadvisorCollector reports containers and pods under cAdvisor's names.
type cadvisorCollector struct {
	Sources
	descs map[*stats.Family]*prometheus.Desc
}

func newCadvisorCollector(sources Sources) cadvisorCollector {
	c := cadvisorCollector{sources, map[*stats.Family]*prometheus.Desc{}}
	for _, family := range stats.Families() {
		c.descs[family] = prometheus.NewDesc(family.Name, family.Help, family.Labels, nil)
	}
	return c
}

func (c cadvisorCollector) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		descs <- desc
	}
}

func (c cadvisorCollector) Collect(metrics chan<- prometheus.Metric) {
	for _, pod := range c.Pods() {
		c.Stats.Samples(pod, func(sample stats.Sample) {
			desc, described := c.descs[sample.Family]
			if !described {
				return
			}
			kind := prometheus.GaugeValue
			if sample.Family.Counter {
				kind = prometheus.CounterValue
			}
			metric, err := prometheus.NewConstMetric(desc, kind, sample.Value, sample.Labels...)
			if err != nil {
				metric = prometheus.NewInvalidMetric(desc, err)
			}
			metrics <- metric
		})
	}
}
