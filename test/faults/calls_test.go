package faults

import (
	"context"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// These calls return their errors, and may run on any goroutine.

func (n node) runPod(ctx context.Context, config *runtimeapi.PodSandboxConfig) (*testbed.Pod, error) {
	reply, err := n.Runtime.RunPodSandbox(ctx, &runtimeapi.RunPodSandboxRequest{Config: config})
	if err != nil {
		return nil, err
	}
	return n.AdoptPod(reply.GetPodSandboxId(), config), nil
}

func (n node) stopPod(ctx context.Context, id string) error {
	_, err := n.Runtime.StopPodSandbox(ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: id})
	return err
}

func (n node) removePod(ctx context.Context, id string) error {
	_, err := n.Runtime.RemovePodSandbox(ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: id})
	return err
}

func (n node) createContainer(ctx context.Context, pod *testbed.Pod, config *runtimeapi.ContainerConfig) (*testbed.Container, error) {
	reply, err := n.Runtime.CreateContainer(ctx, &runtimeapi.CreateContainerRequest{PodSandboxId: pod.ID, Config: config, SandboxConfig: pod.Config})
	if err != nil {
		return nil, err
	}
	return pod.AdoptContainer(reply.GetContainerId(), config), nil
}

func (n node) startContainer(ctx context.Context, id string) error {
	_, err := n.Runtime.StartContainer(ctx, &runtimeapi.StartContainerRequest{ContainerId: id})
	return err
}

func (n node) stopContainer(ctx context.Context, id string, graceSeconds int64) error {
	_, err := n.Runtime.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: id, Timeout: graceSeconds})
	return err
}

func (n node) removeContainer(ctx context.Context, id string) error {
	_, err := n.Runtime.RemoveContainer(ctx, &runtimeapi.RemoveContainerRequest{ContainerId: id})
	return err
}

func (n node) limitMemory(ctx context.Context, id string, bytes int64) error {
	_, err := n.Runtime.UpdateContainerResources(ctx, &runtimeapi.UpdateContainerResourcesRequest{
		ContainerId: id, Linux: &runtimeapi.LinuxContainerResources{MemoryLimitInBytes: bytes},
	})
	return err
}

func (n node) containerStatus(ctx context.Context, id string) (*runtimeapi.ContainerStatus, error) {
	reply, err := n.Runtime.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: id})
	return reply.GetStatus(), err
}

func errorOf[T any](_ T, err error) error { return err }
