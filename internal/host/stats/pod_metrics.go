package stats

import (
	"cmp"
	"path"
	"slices"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Sample is one series and its present value.
type Sample struct {
	Family *Family
	// ContainerID is empty for a series of the pod as a whole.
	ContainerID string
	// Labels are the values of the family's labels. They are valid UTF-8, and must not be changed.
	Labels []string
	Value  float64
}

// series emits samples of one container or pod.
type series struct {
	containerID string
	identity    []string
	emit        func(Sample)
}

func (p Pod) series(container *runtimeapi.ContainerStatus, cgroupPath, name string, emit func(Sample)) series {
	image := cmp.Or(container.GetImage().GetUserSpecifiedImage(), container.GetImage().GetImage())
	metadata := p.Status.GetMetadata()
	identity := []string{container.GetMetadata().GetName(), cgroupPath, image, name, metadata.GetNamespace(), metadata.GetName()}
	for i, label := range identity {
		identity[i] = strings.ToValidUTF8(label, "\uFFFD")
	}
	return series{containerID: container.GetId(), identity: identity, emit: emit}
}

func (s series) count(family *Family, n uint64, labels ...string) { s.add(family, float64(n), labels) }

func (s series) seconds(family *Family, nanos uint64, labels ...string) {
	s.add(family, float64(nanos)/1e9, labels)
}

func (s series) add(family *Family, value float64, labels []string) {
	all := s.identity
	if len(labels) > 0 {
		all = slices.Concat(s.identity, labels)
	}
	s.emit(Sample{Family: family, ContainerID: s.containerID, Labels: all, Value: value})
}

// Samples emits the series of a pod, then those of each running container. As with cAdvisor, the
// pod's have an empty container label: its interfaces, and the totals of its own cgroup.
func (c *Collector) Samples(pod Pod, emit func(Sample)) {
	if group, own := pod.ownGroup(); own {
		pod.series(nil, group.Path(), "", emit).cgroup(group, 0)
	}
	network := pod.series(nil, pod.Cgroup, pod.Status.GetId(), emit)
	for _, i := range c.interfaces(pod) {
		network.traffic(networkReceived, i.received, i.name)
		network.traffic(networkSent, i.sent, i.name)
	}
	for _, container := range pod.Containers {
		status := container.Status
		t := c.lookup(status.GetId())
		if t.process == nil {
			// The container has no cgroup, so it is named as if it had.
			if s := pod.series(status, path.Join(pod.Cgroup, status.GetId()), status.GetId(), emit); s.sandboxed(container) {
				s.seconds(startTime, uint64(status.GetStartedAt()))
			}
			continue
		}
		s := pod.series(status, t.process.group.Path(), status.GetId(), emit)
		if !s.cgroup(t.process.group, status.GetResources().GetLinux().GetCpuShares()) {
			continue
		}
		s.seconds(startTime, uint64(status.GetStartedAt()))
		s.processes(t.process)
		if t.layer != nil {
			s.layer(t.layer)
		}
	}
}

// PodMetrics returns a pod's samples in CRI's form, which holds only whole numbers.
func (c *Collector) PodMetrics(pod Pod) *runtimeapi.PodSandboxMetrics {
	result := &runtimeapi.PodSandboxMetrics{PodSandboxId: pod.Status.GetId()}
	metrics, owner := &result.Metrics, ""
	c.Samples(pod, func(sample Sample) {
		if sample.ContainerID != owner {
			container := &runtimeapi.ContainerMetrics{ContainerId: sample.ContainerID}
			result.ContainerMetrics = append(result.ContainerMetrics, container)
			metrics, owner = &container.Metrics, sample.ContainerID
		}
		kind := runtimeapi.MetricType_GAUGE
		if sample.Family.Counter {
			kind = runtimeapi.MetricType_COUNTER
		}
		*metrics = append(*metrics, &runtimeapi.Metric{
			Name: sample.Family.Name, MetricType: kind, LabelValues: sample.Labels, Value: value(uint64(sample.Value)),
		})
	})
	return result
}
