package pods

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Remove stops the pods, each container with its grace period, and removes them. The server gets patience for each
// call, beyond a grace period.
func (s Server) Remove(ctx context.Context, pods []*Pod, patience time.Duration) error {
	for _, wave := range s.Waves(ctx, pods, patience) {
		if err := inParallel(wave, func(pod *Pod) error {
			if err := s.remove(ctx, pod, patience); err != nil {
				return fmt.Errorf("pod %s: %w", pod.Name, err)
			}
			return nil
		}); err != nil {
			return err
		}
	}
	return nil
}

// Waves returns the pods in the order of their removal. Those on the node's network go last. To free another pod's
// address, a network plugin may need its agent or the API server, and those are among them.
func (s Server) Waves(ctx context.Context, pods []*Pod, patience time.Duration) [][]*Pod {
	var first, last []*Pod
	for _, pod := range pods {
		if s.onNodeNetwork(ctx, pod, patience) {
			last = append(last, pod)
		} else {
			first = append(first, pod)
		}
	}
	return [][]*Pod{first, last}
}

// onNodeNetwork decides only the order, so a sandbox whose status cannot be read counts as an ordinary one.
func (s Server) onNodeNetwork(ctx context.Context, pod *Pod, patience time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return slices.ContainsFunc(pod.Sandboxes, func(sandbox *runtimeapi.PodSandbox) bool {
		response, _ := s.PodSandboxStatus(ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: sandbox.GetId()})
		return response.GetStatus().GetLinux().GetNamespaces().GetOptions().GetNetwork() == runtimeapi.NamespaceMode_NODE
	})
}

func (s Server) remove(ctx context.Context, pod *Pod, patience time.Duration) error {
	if err := inParallel(pod.Containers, func(container *runtimeapi.Container) error {
		if container.GetState() == runtimeapi.ContainerState_CONTAINER_EXITED {
			return nil
		}
		request := &runtimeapi.StopContainerRequest{ContainerId: container.GetId(), Timeout: int64(grace(container).Seconds())}
		return call(ctx, "stop container "+container.GetMetadata().GetName(), grace(container)+patience, s.StopContainer, request)
	}); err != nil {
		return err
	}
	for _, sandbox := range pod.Sandboxes {
		if err := call(ctx, "stop its sandbox", patience, s.StopPodSandbox, &runtimeapi.StopPodSandboxRequest{PodSandboxId: sandbox.GetId()}); err != nil {
			return err
		}
	}
	for _, container := range pod.Containers {
		request := &runtimeapi.RemoveContainerRequest{ContainerId: container.GetId()}
		if err := call(ctx, "remove container "+container.GetMetadata().GetName(), patience, s.RemoveContainer, request); err != nil {
			return err
		}
	}
	for _, sandbox := range pod.Sandboxes {
		if err := call(ctx, "remove its sandbox", patience, s.RemovePodSandbox, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: sandbox.GetId()}); err != nil {
			return err
		}
	}
	return nil
}

// call makes a request that is satisfied if its object is gone.
func call[Request, Response any](ctx context.Context, what string, timeout time.Duration,
	method func(context.Context, Request, ...grpc.CallOption) (Response, error), request Request,
) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if _, err := method(ctx, request); err != nil && status.Code(err) != codes.NotFound {
		return fmt.Errorf("%s: %w", what, err)
	}
	return nil
}

// inParallel lets every item finish, so that one's failure does not cut another's grace period short.
func inParallel[Item any](items []Item, do func(Item) error) error {
	errs := make([]error, len(items))
	var group sync.WaitGroup
	for i, item := range items {
		group.Go(func() { errs[i] = do(item) })
	}
	group.Wait()
	return errors.Join(errs...)
}
