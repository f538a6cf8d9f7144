package runtime

import (
	"context"
	"fmt"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend/fake"
)

// Each method whose name begins with try makes one CRI call and returns its error. The others fail the test on one.

// call makes a CRI call. If the server crashes meanwhile, the answer is lost.
func call[Request, Response any](ctx context.Context, r *rig, method func(*Service, context.Context, Request) (Response, error), request Request) (Response, error) {
	s := r.server.Load()
	response, err := method(s.Service, ctx, request)
	if s.crashed.Load() {
		var none Response
		return none, errCrashed
	}
	return response, err
}

type podOption func(*runtimeapi.RunPodSandboxRequest)

func namespacesOf(request *runtimeapi.RunPodSandboxRequest) *runtimeapi.NamespaceOption {
	return request.GetConfig().GetLinux().GetSecurityContext().GetNamespaceOptions()
}

func sharedPID(request *runtimeapi.RunPodSandboxRequest) {
	namespacesOf(request).Pid = runtimeapi.NamespaceMode_POD
}

func hostNetwork(request *runtimeapi.RunPodSandboxRequest) { namespacesOf(request).Network = nodeMode }

func sandboxedHandler(request *runtimeapi.RunPodSandboxRequest) {
	request.RuntimeHandler = fake.SandboxedHandler
}

func podRequest(name string, options ...podOption) *runtimeapi.RunPodSandboxRequest {
	request := &runtimeapi.RunPodSandboxRequest{Config: &runtimeapi.PodSandboxConfig{
		Metadata:  &runtimeapi.PodSandboxMetadata{Name: name, Namespace: "test", Uid: "uid-" + name},
		DnsConfig: &runtimeapi.DNSConfig{Servers: []string{"192.0.2.53"}},
		Linux: &runtimeapi.LinuxPodSandboxConfig{SecurityContext: &runtimeapi.LinuxSandboxSecurityContext{
			NamespaceOptions: &runtimeapi.NamespaceOption{Pid: runtimeapi.NamespaceMode_CONTAINER},
		}},
	}}
	for _, option := range options {
		option(request)
	}
	return request
}

type containerOption func(*runtimeapi.ContainerConfig)

func joinPodPID(config *runtimeapi.ContainerConfig) {
	config.Linux.SecurityContext.NamespaceOptions.Pid = runtimeapi.NamespaceMode_POD
}

// containerRequest asks for a container that runs a script of the fake shell.
func containerRequest(podID, name, script string, options ...containerOption) *runtimeapi.CreateContainerRequest {
	config := &runtimeapi.ContainerConfig{
		Metadata: &runtimeapi.ContainerMetadata{Name: name}, Image: &runtimeapi.ImageSpec{Image: shellImage}, Command: []string{"sh", "-c", script},
		Linux: &runtimeapi.LinuxContainerConfig{SecurityContext: &runtimeapi.LinuxContainerSecurityContext{
			NamespaceOptions: &runtimeapi.NamespaceOption{Pid: runtimeapi.NamespaceMode_CONTAINER},
		}},
	}
	for _, option := range options {
		option(config)
	}
	return &runtimeapi.CreateContainerRequest{PodSandboxId: podID, Config: config}
}

func (r *rig) tryRunPod(ctx context.Context, name string, options ...podOption) (string, error) {
	response, err := call(ctx, r, (*Service).RunPodSandbox, podRequest(name, options...))
	return response.GetPodSandboxId(), err
}

func (r *rig) tryStopPod(ctx context.Context, id string) error {
	_, err := call(ctx, r, (*Service).StopPodSandbox, &runtimeapi.StopPodSandboxRequest{PodSandboxId: id})
	return err
}

func (r *rig) tryRemovePod(ctx context.Context, id string) error {
	_, err := call(ctx, r, (*Service).RemovePodSandbox, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: id})
	return err
}

func (r *rig) tryCreate(ctx context.Context, podID, name, script string, options ...containerOption) (string, error) {
	response, err := call(ctx, r, (*Service).CreateContainer, containerRequest(podID, name, script, options...))
	return response.GetContainerId(), err
}

func (r *rig) tryStart(ctx context.Context, id string) error {
	_, err := call(ctx, r, (*Service).StartContainer, &runtimeapi.StartContainerRequest{ContainerId: id})
	return err
}

func (r *rig) tryStop(ctx context.Context, id string, graceSeconds int64) error {
	_, err := call(ctx, r, (*Service).StopContainer, &runtimeapi.StopContainerRequest{ContainerId: id, Timeout: graceSeconds})
	return err
}

func (r *rig) tryRemove(ctx context.Context, id string) error {
	_, err := call(ctx, r, (*Service).RemoveContainer, &runtimeapi.RemoveContainerRequest{ContainerId: id})
	return err
}

func (r *rig) tryUpdate(ctx context.Context, id string, resources *runtimeapi.LinuxContainerResources) error {
	_, err := call(ctx, r, (*Service).UpdateContainerResources, &runtimeapi.UpdateContainerResourcesRequest{ContainerId: id, Linux: resources})
	return err
}

func (r *rig) tryExec(ctx context.Context, id, script string, timeoutSeconds int64) (*runtimeapi.ExecSyncResponse, error) {
	return call(ctx, r, (*Service).ExecSync, &runtimeapi.ExecSyncRequest{ContainerId: id, Cmd: []string{"sh", "-c", script}, Timeout: timeoutSeconds})
}

func (r *rig) tryListPods(ctx context.Context) ([]*runtimeapi.PodSandbox, error) {
	response, err := call(ctx, r, (*Service).ListPodSandbox, &runtimeapi.ListPodSandboxRequest{})
	return response.GetItems(), err
}

func (r *rig) tryListContainers(ctx context.Context) ([]*runtimeapi.Container, error) {
	response, err := call(ctx, r, (*Service).ListContainers, &runtimeapi.ListContainersRequest{})
	return response.GetContainers(), err
}

func (r *rig) runPod(name string, options ...podOption) string {
	r.t.Helper()
	id, err := r.tryRunPod(r.t.Context(), name, options...)
	require.NoError(r.t, err)
	return id
}

func (r *rig) create(podID, name, script string, options ...containerOption) string {
	r.t.Helper()
	id, err := r.tryCreate(r.t.Context(), podID, name, script, options...)
	require.NoError(r.t, err)
	return id
}

// run creates and starts a container, and lets it get as far as it can at once.
func (r *rig) run(podID, name, script string, options ...containerOption) string {
	r.t.Helper()
	id := r.create(podID, name, script, options...)
	require.NoError(r.t, r.tryStart(r.t.Context(), id))
	synctest.Wait()
	return id
}

func (r *rig) pods() []*runtimeapi.PodSandbox {
	r.t.Helper()
	pods, err := r.tryListPods(r.t.Context())
	require.NoError(r.t, err)
	return pods
}

func (r *rig) containers() []*runtimeapi.Container {
	r.t.Helper()
	containers, err := r.tryListContainers(r.t.Context())
	require.NoError(r.t, err)
	return containers
}

func (r *rig) podStatus(id string) *runtimeapi.PodSandboxStatus {
	r.t.Helper()
	response, err := call(r.t.Context(), r, (*Service).PodSandboxStatus, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: id})
	require.NoError(r.t, err)
	return response.GetStatus()
}

func (r *rig) status(id string) *runtimeapi.ContainerStatus {
	r.t.Helper()
	response, err := call(r.t.Context(), r, (*Service).ContainerStatus, &runtimeapi.ContainerStatusRequest{ContainerId: id})
	require.NoError(r.t, err)
	return response.GetStatus()
}

const (
	ready    = runtimeapi.PodSandboxState_SANDBOX_READY
	notReady = runtimeapi.PodSandboxState_SANDBOX_NOTREADY
	created  = runtimeapi.ContainerState_CONTAINER_CREATED
	running  = runtimeapi.ContainerState_CONTAINER_RUNNING
	exited   = runtimeapi.ContainerState_CONTAINER_EXITED
)

// assertExit checks that a container has exited in this way.
func (r *rig) assertExit(id string, code int32, reason string) {
	r.t.Helper()
	status := r.status(id)
	assert.Equal(r.t, fmt.Sprint(exited, " ", code, " ", reason), fmt.Sprint(status.GetState(), " ", status.GetExitCode(), " ", status.GetReason()))
}
