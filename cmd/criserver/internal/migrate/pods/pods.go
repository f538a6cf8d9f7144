// Package pods lists and gracefully removes the pods of any CRI server.
package pods

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const (
	graceAnnotation = "io.kubernetes.pod.terminationGracePeriod"
	// defaultGrace is Kubernetes' default, and leastGrace is what kubelet gives even a pod that asks for none.
	defaultGrace = 30 * time.Second
	leastGrace   = 2 * time.Second
	// crashWindow is twice kubelet's longest pause before a restart.
	crashWindow = 10 * time.Minute
	steadyAge   = 30 * time.Second
	// maxMessage is kubelet's limit too.
	maxMessage = 16 << 20
)

// Server is a connection to a CRI server.
type Server struct {
	runtimeapi.RuntimeServiceClient
	Close func()
}

// Dial connects, at the first call, to the server on a socket.
func Dial(socket string) (Server, error) {
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessage)))
	if err != nil {
		return Server{}, err
	}
	return Server{runtimeapi.NewRuntimeServiceClient(conn), func() { conn.Close() }}, nil
}

// CgroupDriver returns the one that the server gives kubelet, or "" if it is too old to say.
func (s Server) CgroupDriver(ctx context.Context) (string, error) {
	response, err := s.RuntimeConfig(ctx, &runtimeapi.RuntimeConfigRequest{})
	if status.Code(err) == codes.Unimplemented {
		return "", nil
	} else if err != nil {
		return "", fmt.Errorf("ask for the cgroup driver: %w", err)
	}
	return strings.ToLower(response.GetLinux().GetCgroupDriver().String()), nil
}

// Pod is the sandboxes and containers of one of kubelet's pods, the dead ones included.
type Pod struct {
	// Name is namespace/name.
	UID, Name  string
	Sandboxes  []*runtimeapi.PodSandbox
	Containers []*runtimeapi.Container
}

// List returns the server's pods, by name.
func (s Server) List(ctx context.Context) ([]*Pod, error) {
	sandboxes, err := s.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{})
	if err != nil {
		return nil, fmt.Errorf("list the pods: %w", err)
	}
	containers, err := s.ListContainers(ctx, &runtimeapi.ListContainersRequest{})
	if err != nil {
		return nil, fmt.Errorf("list the containers: %w", err)
	}
	byUID, bySandbox := map[string]*Pod{}, map[string]*Pod{}
	find := func(uid, namespace, name string) *Pod {
		if byUID[uid] == nil {
			byUID[uid] = &Pod{UID: uid, Name: namespace + "/" + name}
		}
		return byUID[uid]
	}
	for _, sandbox := range sandboxes.GetItems() {
		meta := sandbox.GetMetadata()
		// cri-dockerd lists a sandbox of which only its checkpoint is left, with no UID.
		pod := find(cmp.Or(meta.GetUid(), sandbox.GetId()), meta.GetNamespace(), meta.GetName())
		pod.Sandboxes, bySandbox[sandbox.GetId()] = append(pod.Sandboxes, sandbox), pod
	}
	for _, container := range containers.GetContainers() {
		pod := bySandbox[container.GetPodSandboxId()]
		// On Docker a container can outlive its sandbox.
		if labels := container.GetLabels(); pod == nil {
			pod = find(cmp.Or(labels["io.kubernetes.pod.uid"], container.GetId()), labels["io.kubernetes.pod.namespace"], labels["io.kubernetes.pod.name"])
		}
		pod.Containers = append(pod.Containers, container)
	}
	return slices.SortedFunc(maps.Values(byUID), func(a, b *Pod) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.UID, b.UID))
	}), nil
}

// Handlers returns the runtime handlers that the pods' ready sandboxes name.
func (s Server) Handlers(ctx context.Context, pods []*Pod) (names []string) {
	for _, pod := range pods {
		for _, sandbox := range pod.Sandboxes {
			if sandbox.GetState() != runtimeapi.PodSandboxState_SANDBOX_READY {
				continue
			}
			// cri-dockerd names it only in the status. A sandbox that has just gone has none.
			response, _ := s.PodSandboxStatus(ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: sandbox.GetId()})
			if name := cmp.Or(sandbox.GetRuntimeHandler(), response.GetStatus().GetRuntimeHandler()); name != "" && !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
	}
	return names
}

// Ready reports whether the pod has a ready sandbox.
func (p *Pod) Ready() bool {
	return slices.ContainsFunc(p.Sandboxes, func(s *runtimeapi.PodSandbox) bool {
		return s.GetState() == runtimeapi.PodSandboxState_SANDBOX_READY
	})
}

// Running returns the containers that run.
func (p *Pod) Running() []*runtimeapi.Container {
	return slices.DeleteFunc(slices.Clone(p.Containers), func(c *runtimeapi.Container) bool {
		return c.GetState() != runtimeapi.ContainerState_CONTAINER_RUNNING
	})
}

// Steady reports whether a running container is neither too new to judge, nor between two crashes.
func (p *Pod) Steady(container *runtimeapi.Container) bool {
	age := func(c *runtimeapi.Container) time.Duration { return time.Since(time.Unix(0, c.GetCreatedAt())) }
	return age(container) >= steadyAge && !slices.ContainsFunc(p.Containers, func(c *runtimeapi.Container) bool {
		return c != container && c.GetMetadata().GetName() == container.GetMetadata().GetName() && age(c) < crashWindow
	})
}

// IDs returns those of the pod's sandboxes and containers.
func (p *Pod) IDs() (ids []string) {
	for _, sandbox := range p.Sandboxes {
		ids = append(ids, sandbox.GetId())
	}
	for _, container := range p.Containers {
		ids = append(ids, container.GetId())
	}
	return ids
}

// Grace is the longest grace period of the containers that run.
func (p *Pod) Grace() (longest time.Duration) {
	for _, container := range p.Running() {
		longest = max(longest, grace(container))
	}
	return longest
}

// HasPreStop reports whether a running container has a preStop hook.
func (p *Pod) HasPreStop() bool {
	return slices.ContainsFunc(p.Running(), func(c *runtimeapi.Container) bool {
		return c.GetAnnotations()["io.kubernetes.container.preStopHandler"] != ""
	})
}

func grace(container *runtimeapi.Container) time.Duration {
	seconds, err := strconv.ParseInt(container.GetAnnotations()[graceAnnotation], 10, 32)
	if err != nil {
		return defaultGrace
	}
	return max(time.Duration(seconds)*time.Second, leastGrace)
}
