package contract

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

type (
	containerSecurity = runtimeapi.LinuxContainerSecurityContext
	sandboxSecurity   = runtimeapi.LinuxSandboxSecurityContext
)

// withConfig lays fields over a container's configuration. Lists are appended to.
func withConfig(fields *runtimeapi.ContainerConfig) testbed.ContainerOption {
	return func(config *runtimeapi.ContainerConfig) { proto.Merge(config, fields) }
}

func withSecurity(fields *containerSecurity) testbed.ContainerOption {
	return withConfig(&runtimeapi.ContainerConfig{Linux: &runtimeapi.LinuxContainerConfig{SecurityContext: fields}})
}

func withResources(fields *runtimeapi.LinuxContainerResources) testbed.ContainerOption {
	return withConfig(&runtimeapi.ContainerConfig{Linux: &runtimeapi.LinuxContainerConfig{Resources: fields}})
}

func withMounts(mounts ...*runtimeapi.Mount) testbed.ContainerOption {
	return withConfig(&runtimeapi.ContainerConfig{Mounts: mounts})
}

// withPodConfig lays fields over a pod's configuration. Lists are appended to.
func withPodConfig(fields *runtimeapi.PodSandboxConfig) testbed.PodOption {
	return func(config *runtimeapi.PodSandboxConfig) { proto.Merge(config, fields) }
}

func withPodLinux(fields *runtimeapi.LinuxPodSandboxConfig) testbed.PodOption {
	return withPodConfig(&runtimeapi.PodSandboxConfig{Linux: fields})
}

func withPodSecurity(fields *sandboxSecurity) testbed.PodOption {
	return withPodLinux(&runtimeapi.LinuxPodSandboxConfig{SecurityContext: fields})
}

func int64Value(value int64) *runtimeapi.Int64Value { return &runtimeapi.Int64Value{Value: value} }

// useInParallel is testbed.Use for a test that leaves the server, the daemons and other tests' pods alone.
func useInParallel(t *testing.T) *testbed.Node {
	t.Helper()
	t.Parallel()
	return testbed.Use(t)
}

// underBothPIDModes matters because critest nearly always shares the PID namespace, and kubelet nearly never does.
func underBothPIDModes(t *testing.T, test func(*testing.T, *testbed.Node, runtimeapi.NamespaceMode)) {
	t.Parallel()
	for _, mode := range []runtimeapi.NamespaceMode{runtimeapi.NamespaceMode_CONTAINER, runtimeapi.NamespaceMode_POD} {
		t.Run(mode.String(), func(t *testing.T) { test(t, testbed.Use(t), mode) })
	}
}

// assertRefusal checks an error's code, and that its message holds each of the words.
func assertRefusal(t *testing.T, err error, code codes.Code, words ...string) {
	t.Helper()
	if !assert.Error(t, err, "wanted %s, naming %q", code, words) {
		return
	}
	assert.Equal(t, code.String(), status.Code(err).String(), "%v", err)
	for _, word := range words {
		assert.Contains(t, status.Convert(err).Message(), word)
	}
}

// createError is the answer of CreateContainer alone.
func createError(pod *testbed.Pod, options ...testbed.ContainerOption) error {
	_, err := pod.TryCreate(pod.ContainerConfig(options...))
	return err
}

func runPodError(client *testbed.Client, options ...testbed.PodOption) error {
	_, err := client.TryRunPod(client.PodConfig(options...), "")
	return err
}

func assertSameMessage(t *testing.T, want, got proto.Message) {
	t.Helper()
	assert.True(t, proto.Equal(want, got), "want: %v\n got: %v", want, got)
}
