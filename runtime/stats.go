package runtime

import (
	"context"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/host/stats"
	"github.com/criserver/criserver/internal/rpc"
	"github.com/criserver/criserver/proto/statev1"
)

// ContainerStats reads one container's figures from the kernel.
func (s *Service) ContainerStats(_ context.Context, request *runtimeapi.ContainerStatsRequest) (*runtimeapi.ContainerStatsResponse, error) {
	c, err := s.findContainer(request.GetContainerId())
	if err != nil {
		return nil, err
	}
	return &runtimeapi.ContainerStatsResponse{Stats: s.options.Stats.Container(s.containerForStats(c))}, nil
}

// ListContainerStats reads the figures of every container.
func (s *Service) ListContainerStats(_ context.Context, request *runtimeapi.ListContainerStatsRequest) (*runtimeapi.ListContainerStatsResponse, error) {
	figures, err := s.containerStats(request.GetFilter())
	return &runtimeapi.ListContainerStatsResponse{Stats: figures}, err
}

// StreamContainerStats is ListContainerStats in batches.
func (s *Service) StreamContainerStats(request *runtimeapi.StreamContainerStatsRequest, stream runtimeapi.RuntimeService_StreamContainerStatsServer) error {
	figures, err := s.containerStats(request.GetFilter())
	if err != nil {
		return err
	}
	return rpc.SendBatches(figures, func(figures []*runtimeapi.ContainerStats) error {
		return stream.Send(&runtimeapi.StreamContainerStatsResponse{ContainerStats: figures})
	})
}

// PodSandboxStats reads one pod's figures from the kernel.
func (s *Service) PodSandboxStats(_ context.Context, request *runtimeapi.PodSandboxStatsRequest) (*runtimeapi.PodSandboxStatsResponse, error) {
	p, err := s.findPod(request.GetPodSandboxId())
	if err != nil {
		return nil, err
	}
	return &runtimeapi.PodSandboxStatsResponse{Stats: s.options.Stats.Pod(s.podForStats(p))}, nil
}

// ListPodSandboxStats reads the figures of the ready pods.
func (s *Service) ListPodSandboxStats(_ context.Context, request *runtimeapi.ListPodSandboxStatsRequest) (*runtimeapi.ListPodSandboxStatsResponse, error) {
	figures, err := measureReadyPods(s, request.GetFilter(), s.options.Stats.Pod)
	return &runtimeapi.ListPodSandboxStatsResponse{Stats: figures}, err
}

// StreamPodSandboxStats is ListPodSandboxStats in batches.
func (s *Service) StreamPodSandboxStats(request *runtimeapi.StreamPodSandboxStatsRequest, stream runtimeapi.RuntimeService_StreamPodSandboxStatsServer) error {
	figures, err := measureReadyPods(s, request.GetFilter(), s.options.Stats.Pod)
	if err != nil {
		return err
	}
	return rpc.SendBatches(figures, func(figures []*runtimeapi.PodSandboxStats) error {
		return stream.Send(&runtimeapi.StreamPodSandboxStatsResponse{PodSandboxStats: figures})
	})
}

// ListMetricDescriptors describes the series that ListPodSandboxMetrics emits.
func (s *Service) ListMetricDescriptors(context.Context, *runtimeapi.ListMetricDescriptorsRequest) (*runtimeapi.ListMetricDescriptorsResponse, error) {
	return &runtimeapi.ListMetricDescriptorsResponse{Descriptors: s.options.Stats.Descriptors()}, nil
}

// ListPodSandboxMetrics gives the ready pods' figures under cAdvisor's names.
func (s *Service) ListPodSandboxMetrics(context.Context, *runtimeapi.ListPodSandboxMetricsRequest) (*runtimeapi.ListPodSandboxMetricsResponse, error) {
	figures, err := measureReadyPods(s, nil, s.options.Stats.PodMetrics)
	return &runtimeapi.ListPodSandboxMetricsResponse{PodMetrics: figures}, err
}

// StreamPodSandboxMetrics is ListPodSandboxMetrics in batches.
func (s *Service) StreamPodSandboxMetrics(_ *runtimeapi.StreamPodSandboxMetricsRequest, stream runtimeapi.RuntimeService_StreamPodSandboxMetricsServer) error {
	figures, err := measureReadyPods(s, nil, s.options.Stats.PodMetrics)
	if err != nil {
		return err
	}
	return rpc.SendBatches(figures, func(figures []*runtimeapi.PodSandboxMetrics) error {
		return stream.Send(&runtimeapi.StreamPodSandboxMetricsResponse{PodSandboxMetrics: figures})
	})
}

// Pods returns every pod with its containers, for the metrics listener.
func (s *Service) Pods() []stats.Pod {
	var pods []stats.Pod
	for _, p := range s.pods.WithPrefix("") {
		pods = append(pods, s.podForStats(p))
	}
	return pods
}

// containerStats includes exited containers, whose layers still count towards their pod's storage.
func (s *Service) containerStats(filter *runtimeapi.ContainerStatsFilter) ([]*runtimeapi.ContainerStats, error) {
	if err := s.daemon.Err(); err != nil {
		return nil, err
	}
	var chosen []stats.Container
	for _, c := range s.visibleContainers(filter.GetId(), filter.GetPodSandboxId()) {
		if selects(filter.GetLabelSelector(), c.View().GetLabels()) {
			chosen = append(chosen, s.containerForStats(c))
		}
	}
	return stats.Each(chosen, s.options.Stats.Container), nil
}

func measureReadyPods[T *runtimeapi.PodSandboxStats | *runtimeapi.PodSandboxMetrics](
	s *Service, filter *runtimeapi.PodSandboxStatsFilter, measure func(stats.Pod) T,
) ([]T, error) {
	if err := s.daemon.Err(); err != nil {
		return nil, err
	}
	var chosen []stats.Pod
	for _, p := range s.pods.WithPrefix(filter.GetId()) {
		if v := p.View(); v.GetPhase() == statev1.Pod_READY && selects(filter.GetLabelSelector(), v.GetConfig().GetLabels()) {
			chosen = append(chosen, s.podForStats(p))
		}
	}
	return stats.Each(chosen, measure), nil
}

func (s *Service) podForStats(p *pod) stats.Pod {
	v := p.View()
	pod := stats.Pod{Status: v.status, Cgroup: v.cgroupPath(), NetNS: v.paths().Net}
	for _, c := range p.containers() {
		if c.View().Visible() {
			pod.Containers = append(pod.Containers, s.containerForStats(c))
		}
	}
	return pod
}
