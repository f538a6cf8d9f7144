package dockershim

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func (s *standIn) CreateContainer(ctx context.Context, request *runtimeapi.CreateContainerRequest) (*runtimeapi.CreateContainerResponse, error) {
	asked, pod, pause := request.GetConfig(), request.GetSandboxConfig(), "container:"+request.GetPodSandboxId()
	config := &container.Config{
		Image: asked.GetImage().GetImage(), Entrypoint: asked.GetCommand(), Cmd: asked.GetArgs(),
		OpenStdin: asked.GetStdin(), StdinOnce: asked.GetStdinOnce(), Tty: asked.GetTty(),
		Labels: dockerLabels(asked.GetLabels(), asked.GetAnnotations(), map[string]string{
			labelType: "container", labelSandbox: request.GetPodSandboxId(), labelLogPath: filepath.Join(pod.GetLogDirectory(), asked.GetLogPath()),
		}),
	}
	limits := asked.GetLinux().GetResources()
	host := &container.HostConfig{
		NetworkMode: container.NetworkMode(pause), IpcMode: container.IpcMode(pause), OomScoreAdj: int(limits.GetOomScoreAdj()),
		Resources: container.Resources{
			CgroupParent: cgroupParent(pod), CPUShares: limits.GetCpuShares(), CPUPeriod: limits.GetCpuPeriod(), CPUQuota: limits.GetCpuQuota(),
			Memory: limits.GetMemoryLimitInBytes(), MemorySwap: limits.GetMemoryLimitInBytes(),
		},
	}
	options := asked.GetLinux().GetSecurityContext().GetNamespaceOptions()
	if options.GetPid() == runtimeapi.NamespaceMode_POD {
		host.PidMode = container.PidMode(pause)
	}
	if options.GetNetwork() == onNode {
		host.UTSMode = "host"
	}
	for _, m := range asked.GetMounts() {
		host.Mounts = append(host.Mounts, mount.Mount{Type: mount.TypeBind, Source: m.GetHostPath(), Target: m.GetContainerPath(), ReadOnly: m.GetReadonly()})
	}
	created, err := s.docker.ContainerCreate(context.WithoutCancel(ctx), config, host, nil, nil,
		dockerName(asked.GetMetadata().GetName(), pod.GetMetadata(), asked.GetMetadata().GetAttempt()))
	return &runtimeapi.CreateContainerResponse{ContainerId: created.ID}, err
}

func (s *standIn) StartContainer(ctx context.Context, request *runtimeapi.StartContainerRequest) (*runtimeapi.StartContainerResponse, error) {
	ctx = context.WithoutCancel(ctx)
	startErr := s.docker.ContainerStart(ctx, request.GetContainerId(), container.StartOptions{})
	c, err := s.inspect(ctx, request.GetContainerId())
	if err == nil && c.LogPath != "" {
		err = os.Symlink(c.LogPath, c.Config.Labels[labelLogPath])
	}
	return &runtimeapi.StartContainerResponse{}, errors.Join(startErr, err)
}

func (s *standIn) StopContainer(ctx context.Context, request *runtimeapi.StopContainerRequest) (*runtimeapi.StopContainerResponse, error) {
	return &runtimeapi.StopContainerResponse{}, s.docker.ContainerStop(ctx, request.GetContainerId(), container.StopOptions{Timeout: new(int(request.GetTimeout()))})
}

func (s *standIn) RemoveContainer(ctx context.Context, request *runtimeapi.RemoveContainerRequest) (*runtimeapi.RemoveContainerResponse, error) {
	return &runtimeapi.RemoveContainerResponse{}, s.docker.ContainerRemove(context.WithoutCancel(ctx), request.GetContainerId(), container.RemoveOptions{Force: true})
}

func (s *standIn) ContainerStatus(ctx context.Context, request *runtimeapi.ContainerStatusRequest) (*runtimeapi.ContainerStatusResponse, error) {
	c, err := s.inspect(ctx, request.GetContainerId())
	if err != nil {
		return nil, err
	}
	image, err := s.docker.ImageInspect(ctx, c.Image)
	if err != nil {
		return nil, err
	}
	status := &runtimeapi.ContainerStatus{
		Id: c.ID, Metadata: &runtimeapi.ContainerMetadata{Name: c.name, Attempt: c.attempt}, State: c.containerState(),
		CreatedAt: nanoseconds(c.Created), StartedAt: nanoseconds(c.State.StartedAt), FinishedAt: nanoseconds(c.State.FinishedAt),
		Image: &runtimeapi.ImageSpec{Image: image.RepoTags[0]}, ImageRef: "docker-pullable://" + image.RepoDigests[0],
		ExitCode: int32(c.State.ExitCode), Message: c.State.Error, Labels: c.labels, Annotations: c.annotations, LogPath: c.Config.Labels[labelLogPath],
	}
	for _, m := range c.Mounts {
		status.Mounts = append(status.Mounts, &runtimeapi.Mount{HostPath: m.Source, ContainerPath: m.Destination, Readonly: !m.RW})
	}
	switch {
	case status.GetState() != runtimeapi.ContainerState_CONTAINER_EXITED:
	case status.GetFinishedAt() == 0:
		status.Reason, status.StartedAt, status.FinishedAt = "ContainerCannotRun", status.GetCreatedAt(), status.GetCreatedAt()
	case status.GetExitCode() == 0:
		status.Reason = "Completed"
	default:
		status.Reason = "Error"
	}
	return &runtimeapi.ContainerStatusResponse{Status: status}, nil
}

func (o object) containerState() runtimeapi.ContainerState {
	switch {
	case o.State.Running:
		return runtimeapi.ContainerState_CONTAINER_RUNNING
	case nanoseconds(o.State.FinishedAt) == 0 && o.State.ExitCode == 0:
		return runtimeapi.ContainerState_CONTAINER_CREATED
	}
	return runtimeapi.ContainerState_CONTAINER_EXITED
}

func (s *standIn) ListContainers(ctx context.Context, request *runtimeapi.ListContainersRequest) (*runtimeapi.ListContainersResponse, error) {
	filter, response := request.GetFilter(), &runtimeapi.ListContainersResponse{}
	all, err := s.list(ctx, "container", filter.GetLabelSelector())
	for _, c := range all {
		if filter.GetState() == nil || filter.GetState().GetState() == c.containerState() {
			response.Containers = append(response.Containers, &runtimeapi.Container{
				Id: c.ID, PodSandboxId: c.Config.Labels[labelSandbox], Metadata: &runtimeapi.ContainerMetadata{Name: c.name, Attempt: c.attempt},
				Image: &runtimeapi.ImageSpec{Image: c.Config.Image}, ImageRef: c.Image, State: c.containerState(), CreatedAt: nanoseconds(c.Created),
				Labels: c.labels, Annotations: c.annotations,
			})
		}
	}
	return response, err
}
