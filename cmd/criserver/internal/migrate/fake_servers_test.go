package migrate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/cmd/criserver/internal/check"
	"github.com/criserver/criserver/cmd/criserver/internal/convert"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/pods"
	"github.com/criserver/criserver/internal/config"
)

// fakeServer is the CRI server on one socket. A call that it lacks panics.
type fakeServer struct {
	runtimeapi.RuntimeServiceClient
	n      *fakeNode
	socket string
}

func (n *fakeNode) dial(socket string) (pods.Server, error) {
	return pods.Server{RuntimeServiceClient: fakeServer{n: n, socket: socket}, Close: func() {}}, nil
}

// call runs a function on each sandbox that the server sees.
func (s fakeServer) call(ctx context.Context, name string, each func(*fakeSandbox)) error {
	return s.n.effect(ctx, name, func() error {
		if !s.n.serves(s.socket) {
			return status.Error(codes.Unavailable, "connection refused")
		}
		for _, sandbox := range slices.Clone(s.n.sandboxes) {
			if each != nil && sandbox.seenBy(s.socket) {
				each(sandbox)
			}
		}
		return nil
	})
}

func (s fakeServer) Version(ctx context.Context, _ *runtimeapi.VersionRequest, _ ...grpc.CallOption) (*runtimeapi.VersionResponse, error) {
	name := map[string]string{dockerdSocket: config.Docker, pluginSocket: config.Containerd, ourSocket: s.n.backend}[s.socket]
	return &runtimeapi.VersionResponse{RuntimeName: name, RuntimeVersion: "1.2.3"}, s.call(ctx, "Version", nil)
}

func (s fakeServer) Status(ctx context.Context, _ *runtimeapi.StatusRequest, _ ...grpc.CallOption) (*runtimeapi.StatusResponse, error) {
	return &runtimeapi.StatusResponse{}, s.call(ctx, "Status", nil)
}

func (s fakeServer) RuntimeConfig(ctx context.Context, _ *runtimeapi.RuntimeConfigRequest, _ ...grpc.CallOption) (*runtimeapi.RuntimeConfigResponse, error) {
	if s.n.noRuntimeConfig {
		return nil, status.Error(codes.Unimplemented, "unknown method")
	}
	linux := &runtimeapi.LinuxRuntimeConfiguration{CgroupDriver: runtimeapi.CgroupDriver_CGROUPFS}
	return &runtimeapi.RuntimeConfigResponse{Linux: linux}, s.call(ctx, "RuntimeConfig", nil)
}

func (s fakeServer) ListPodSandbox(ctx context.Context, _ *runtimeapi.ListPodSandboxRequest, _ ...grpc.CallOption) (*runtimeapi.ListPodSandboxResponse, error) {
	response := &runtimeapi.ListPodSandboxResponse{}
	return response, s.call(ctx, "ListPodSandbox", func(sandbox *fakeSandbox) {
		item := &runtimeapi.PodSandbox{Id: sandbox.id, Metadata: &runtimeapi.PodSandboxMetadata{Uid: sandbox.pod.name, Name: sandbox.pod.name, Namespace: "default"}}
		if !sandbox.ready {
			item.State = runtimeapi.PodSandboxState_SANDBOX_NOTREADY
		}
		response.Items = append(response.Items, item)
	})
}

func (s fakeServer) ListContainers(ctx context.Context, _ *runtimeapi.ListContainersRequest, _ ...grpc.CallOption) (*runtimeapi.ListContainersResponse, error) {
	response := &runtimeapi.ListContainersResponse{}
	return response, s.call(ctx, "ListContainers", func(sandbox *fakeSandbox) {
		for _, container := range sandbox.containersOn(s.socket) {
			item := &runtimeapi.Container{
				Id: container.id, PodSandboxId: sandbox.id, Metadata: &runtimeapi.ContainerMetadata{Name: "main"},
				State: runtimeapi.ContainerState_CONTAINER_EXITED, CreatedAt: container.created.UnixNano(),
				Annotations: map[string]string{"io.kubernetes.pod.terminationGracePeriod": fmt.Sprint(sandbox.pod.grace)},
			}
			if container.running {
				item.State = runtimeapi.ContainerState_CONTAINER_RUNNING
			}
			response.Containers = append(response.Containers, item)
		}
	})
}

func (s fakeServer) PodSandboxStatus(ctx context.Context, request *runtimeapi.PodSandboxStatusRequest, _ ...grpc.CallOption) (*runtimeapi.PodSandboxStatusResponse, error) {
	options := &runtimeapi.NamespaceOption{}
	response := &runtimeapi.PodSandboxStatusResponse{Status: &runtimeapi.PodSandboxStatus{
		Linux: &runtimeapi.LinuxPodSandboxStatus{Namespaces: &runtimeapi.Namespace{Options: options}},
	}}
	return response, s.call(ctx, "PodSandboxStatus", func(sandbox *fakeSandbox) {
		if sandbox.id != request.GetPodSandboxId() {
			return
		}
		response.Status.RuntimeHandler = sandbox.pod.handler
		if sandbox.pod.nodeNetwork {
			options.Network = runtimeapi.NamespaceMode_NODE
		}
	})
}

func (s fakeServer) ContainerStatus(ctx context.Context, _ *runtimeapi.ContainerStatusRequest, _ ...grpc.CallOption) (*runtimeapi.ContainerStatusResponse, error) {
	return &runtimeapi.ContainerStatusResponse{Status: &runtimeapi.ContainerStatus{ExitCode: 1}}, s.call(ctx, "ContainerStatus", nil)
}

func (s fakeServer) StopContainer(ctx context.Context, request *runtimeapi.StopContainerRequest, _ ...grpc.CallOption) (*runtimeapi.StopContainerResponse, error) {
	return nil, s.call(ctx, "StopContainer "+request.GetContainerId(), func(sandbox *fakeSandbox) {
		for _, container := range sandbox.containersOn(s.socket) {
			if container.id == request.GetContainerId() {
				assert.Equal(s.n.t, max(sandbox.pod.grace, 2), request.GetTimeout(), "the grace period of %s", sandbox.pod.name)
				container.running = false
			}
		}
	})
}

func (s fakeServer) StopPodSandbox(ctx context.Context, request *runtimeapi.StopPodSandboxRequest, _ ...grpc.CallOption) (*runtimeapi.StopPodSandboxResponse, error) {
	return nil, s.call(ctx, "StopPodSandbox", func(sandbox *fakeSandbox) {
		if sandbox.id == request.GetPodSandboxId() {
			assert.False(s.n.t, slices.ContainsFunc(sandbox.containers, func(c *fakeContainer) bool { return c.running }), "%s is killed", sandbox.pod.name)
			sandbox.ready = false
		}
	})
}

func (s fakeServer) RemoveContainer(ctx context.Context, request *runtimeapi.RemoveContainerRequest, _ ...grpc.CallOption) (*runtimeapi.RemoveContainerResponse, error) {
	return nil, s.call(ctx, "RemoveContainer", func(sandbox *fakeSandbox) {
		sandbox.containers = slices.DeleteFunc(sandbox.containers, func(c *fakeContainer) bool {
			assert.False(s.n.t, c.id == request.GetContainerId() && c.running, "%s is killed", sandbox.pod.name)
			return c.id == request.GetContainerId()
		})
	})
}

func (s fakeServer) RemovePodSandbox(ctx context.Context, request *runtimeapi.RemovePodSandboxRequest, _ ...grpc.CallOption) (*runtimeapi.RemovePodSandboxResponse, error) {
	return nil, s.call(ctx, "RemovePodSandbox", func(sandbox *fakeSandbox) {
		if sandbox.id == request.GetPodSandboxId() {
			assert.False(s.n.t, sandbox.ready, "%s keeps its address", sandbox.pod.name)
			s.n.sandboxes = slices.DeleteFunc(s.n.sandboxes, func(other *fakeSandbox) bool { return other == sandbox })
		}
	})
}

// fakeCriserver is the rest of the program.
type fakeCriserver struct{ *fakeNode }

func (fakeCriserver) CRIDockerdDefaults(context.Context, string) ([]string, error) {
	return []string{"--pod-infra-container-image=old.example/pause:1", "--network-plugin="}, nil
}

func (c fakeCriserver) AskDocker(context.Context, string) (*convert.Docker, error) {
	if c.docker == nil {
		return nil, errInjected
	}
	return c.docker, nil
}

func (fakeCriserver) FromCRIDockerd(args []string, target convert.Target) (*convert.Result, error) {
	return convert.FromCRIDockerd(args, target)
}

func (fakeCriserver) FromContainerd(_ context.Context, _ convert.Containerd, target convert.Target) (*convert.Result, error) {
	return &convert.Result{
		Files: []convert.File{
			{Path: target.ConfigFile, Content: []byte("backend: " + target.Backend + "\n"), Mode: 0o644},
			{Path: loginsFile, Content: []byte("hunter2"), Mode: 0o600, Secret: true},
		},
		Dropped:     []convert.Dropped{{Setting: "enable_criu", Value: "true", Reason: "there are no checkpoints"}},
		Differences: []string{"Agents need the new socket."},
	}, nil
}

func (c fakeCriserver) DisablePlugin(context.Context, convert.Containerd) ([]convert.File, error) {
	return []convert.File{{Path: containerdFile, Content: []byte(pluginOff + "\n" + c.files.Text(containerdFile)), Mode: 0o600, Secret: true}}, nil
}

func (fakeCriserver) Settings(configFile []byte) (*config.Config, error) {
	settings := config.Default()
	if strings.Contains(string(configFile), "backend: containerd") {
		settings.Backend = config.Containerd
	}
	settings.AdoptPods = strings.Contains(string(configFile), "adopt-pods: true")
	return settings, nil
}

func (c fakeCriserver) Check(ctx context.Context, _ *config.Config, _ string) (*check.Report, error) {
	report := &check.Report{}
	return report, c.effect(ctx, "check", func() error {
		var names []string
		if c.findings != nil {
			names = c.findings()
		}
		if slices.ContainsFunc(c.sandboxes, func(s *fakeSandbox) bool { return s.ready && !s.seenBy(ourSocket) }) {
			names = append(names, otherPodsCheck)
		}
		for _, name := range names {
			report.Findings = append(report.Findings, check.Finding{Check: name, Level: check.Error, Message: "it is wrong", Fix: "Put it right."})
		}
		if c.brokenHandler != "" {
			finding := check.Finding{Check: "runtime-handlers", Level: check.Error, Message: c.brokenHandler + " is missing", Fix: "Install it."}
			report.Findings, report.OnlyForHandler = append(report.Findings, finding), map[check.Finding]string{finding: c.brokenHandler}
		}
		return nil
	})
}

func (c fakeCriserver) SurveyAdoption(ctx context.Context, _ *config.Config) (map[string]error, error) {
	refused := map[string]error{}
	return refused, c.effect(ctx, "survey", func() error {
		for _, sandbox := range c.sandboxes {
			if sandbox.pod.unadoptable {
				refused[sandbox.id] = errors.New("its checkpoint is missing")
			}
		}
		return nil
	})
}

func (c fakeCriserver) ForgetAdopted(*config.Config) error {
	return c.effect(context.Background(), "forget", func() error {
		assert.False(c.t, c.serves(ourSocket), "criserver still runs")
		for _, sandbox := range c.sandboxes {
			sandbox.adopted = false
		}
		return nil
	})
}
