package runtime

import (
	"context"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// PodSandboxStatus returns a pod's status with those of its containers, as evented PLEG needs.
func (s *Service) PodSandboxStatus(ctx context.Context, request *runtimeapi.PodSandboxStatusRequest) (*runtimeapi.PodSandboxStatusResponse, error) {
	p, err := s.findPod(request.GetPodSandboxId())
	if err != nil {
		return nil, err
	}
	// kubelet keeps the newer of two snapshots, so the time must not be later than what it dates.
	taken := now()
	v := p.View()
	response := &runtimeapi.PodSandboxStatusResponse{Status: v.status, ContainersStatuses: p.containerStatuses(), Timestamp: taken}
	if request.GetVerbose() {
		response.Info, err = verbose("info", s.podInfo(ctx, p, v))
	}
	return response, err
}

// ContainerStatus returns a container's status.
func (s *Service) ContainerStatus(ctx context.Context, request *runtimeapi.ContainerStatusRequest) (*runtimeapi.ContainerStatusResponse, error) {
	c, err := s.findContainer(request.GetContainerId())
	if err != nil {
		return nil, err
	}
	v := c.View()
	response := &runtimeapi.ContainerStatusResponse{Status: v.status}
	if request.GetVerbose() {
		response.Info, err = verbose("info", s.containerInfo(ctx, c, v))
	}
	return response, err
}

func (p *pod) containerStatuses() []*runtimeapi.ContainerStatus {
	var statuses []*runtimeapi.ContainerStatus
	for _, c := range p.containers() {
		if v := c.View(); v.Visible() {
			statuses = append(statuses, v.status)
		}
	}
	return statuses
}
