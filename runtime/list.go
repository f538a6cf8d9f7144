package runtime

import (
	"context"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/rpc"
)

// ListPodSandbox lists pods from memory.
func (s *Service) ListPodSandbox(_ context.Context, request *runtimeapi.ListPodSandboxRequest) (*runtimeapi.ListPodSandboxResponse, error) {
	pods, err := s.listPods(request.GetFilter())
	return &runtimeapi.ListPodSandboxResponse{Items: pods}, err
}

// StreamPodSandboxes is ListPodSandbox in batches.
func (s *Service) StreamPodSandboxes(request *runtimeapi.StreamPodSandboxesRequest, stream runtimeapi.RuntimeService_StreamPodSandboxesServer) error {
	pods, err := s.listPods(request.GetFilter())
	if err != nil {
		return err
	}
	return rpc.SendBatches(pods, func(pods []*runtimeapi.PodSandbox) error {
		return stream.Send(&runtimeapi.StreamPodSandboxesResponse{PodSandboxes: pods})
	})
}

// ListContainers lists containers from memory.
func (s *Service) ListContainers(_ context.Context, request *runtimeapi.ListContainersRequest) (*runtimeapi.ListContainersResponse, error) {
	containers, err := s.listContainers(request.GetFilter())
	return &runtimeapi.ListContainersResponse{Containers: containers}, err
}

// StreamContainers is ListContainers in batches.
func (s *Service) StreamContainers(request *runtimeapi.StreamContainersRequest, stream runtimeapi.RuntimeService_StreamContainersServer) error {
	containers, err := s.listContainers(request.GetFilter())
	if err != nil {
		return err
	}
	return rpc.SendBatches(containers, func(containers []*runtimeapi.Container) error {
		return stream.Send(&runtimeapi.StreamContainersResponse{Containers: containers})
	})
}

func (s *Service) listPods(filter *runtimeapi.PodSandboxFilter) ([]*runtimeapi.PodSandbox, error) {
	if err := s.daemon.Err(); err != nil {
		return nil, err
	}
	pods := s.pods.WithPrefix(filter.GetId())
	listed := make([]*runtimeapi.PodSandbox, 0, len(pods))
	for _, p := range pods {
		item := p.View().listed
		if (filter.GetState() == nil || filter.GetState().GetState() == item.GetState()) && selects(filter.GetLabelSelector(), item.GetLabels()) {
			listed = append(listed, item)
		}
	}
	return listed, nil
}

func (s *Service) listContainers(filter *runtimeapi.ContainerFilter) ([]*runtimeapi.Container, error) {
	if err := s.daemon.Err(); err != nil {
		return nil, err
	}
	containers := s.visibleContainers(filter.GetId(), filter.GetPodSandboxId())
	listed := make([]*runtimeapi.Container, 0, len(containers))
	for _, c := range containers {
		item := c.View().listed
		if (filter.GetState() == nil || filter.GetState().GetState() == item.GetState()) && selects(filter.GetLabelSelector(), item.GetLabels()) {
			listed = append(listed, item)
		}
	}
	return listed, nil
}

func selects(selector, labels map[string]string) bool {
	for key, wanted := range selector {
		if value, found := labels[key]; !found || value != wanted {
			return false
		}
	}
	return true
}
