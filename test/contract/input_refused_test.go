package contract

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

const absentObjectID = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"

// criMethods maps the name of every RPC of both services to its description.
func criMethods() map[string]protoreflect.MethodDescriptor {
	all := map[string]protoreflect.MethodDescriptor{}
	services := new(runtimeapi.VersionRequest).ProtoReflect().Descriptor().ParentFile().Services()
	for i := range services.Len() {
		methods := services.Get(i).Methods()
		for j := range methods.Len() {
			all[string(methods.Get(j).Name())] = methods.Get(j)
		}
	}
	return all
}

// anyMethodCaller calls an RPC that is chosen at run time, and reads all of its answer into reply.
type anyMethodCaller func(method protoreflect.MethodDescriptor, request proto.Message) (reply *dynamicpb.Message, err error)

func newAnyMethodCaller(t *testing.T, client *testbed.Client) anyMethodCaller {
	t.Helper()
	conn, err := grpc.NewClient("unix://"+client.Socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })
	return func(method protoreflect.MethodDescriptor, request proto.Message) (*dynamicpb.Message, error) {
		ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
		defer cancel()
		reply := dynamicpb.NewMessage(method.Output())
		path := fmt.Sprintf("/%s/%s", method.Parent().FullName(), method.Name())
		if !method.IsStreamingServer() {
			return reply, conn.Invoke(ctx, path, request, reply)
		}
		stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, path)
		if err == nil {
			err = stream.SendMsg(request)
		}
		if err == nil && method.Name() == "GetContainerEvents" { // It never ends.
			_, err = stream.Header()
			return reply, err
		}
		for err == nil {
			err = stream.RecvMsg(reply)
		}
		if errors.Is(err, io.EOF) {
			return reply, nil
		}
		return reply, err
	}
}

func TestInputEmptyOrAbsentInEveryRPC(t *testing.T) {
	testbed.SameOnEveryStack(t)
	call := newAnyMethodCaller(t, useInParallel(t).Client)
	const (
		pod       = `pod_sandbox_id: "` + absentObjectID + `" `
		container = `container_id: "` + absentObjectID + `" `
		image     = `image { image: "` + testbed.RegistryHost + `/absent:tag" } `
		filter    = `filter { id: "` + absentObjectID + `" } `
	)
	// An empty request is refused for the required field, if there is one. Absent is a request for an object that does not exist.
	cases := map[string]struct {
		required, absent string
		code             codes.Code
	}{
		"Version": {}, "Status": {}, "RuntimeConfig": {}, "UpdateRuntimeConfig": {}, "GetContainerEvents": {}, "ImageFsInfo": {},
		"ListMetricDescriptors": {}, "ListPodSandboxMetrics": {}, "StreamPodSandboxMetrics": {},
		"ListPodSandbox": {absent: filter}, "ListContainers": {absent: filter}, "ListContainerStats": {absent: filter}, "ListPodSandboxStats": {absent: filter},
		"StreamPodSandboxes": {absent: filter}, "StreamContainers": {absent: filter}, "StreamContainerStats": {absent: filter}, "StreamPodSandboxStats": {absent: filter},
		"ListImages": {absent: "filter {" + image + "}"}, "StreamImages": {absent: "filter {" + image + "}"},

		"RunPodSandbox":             {required: "config"},
		"StopPodSandbox":            {"pod_sandbox_id", pod, codes.OK},
		"RemovePodSandbox":          {"pod_sandbox_id", pod, codes.OK},
		"PodSandboxStatus":          {"pod_sandbox_id", pod, codes.NotFound},
		"PodSandboxStats":           {"pod_sandbox_id", pod, codes.NotFound},
		"UpdatePodSandboxResources": {"pod_sandbox_id", pod, codes.NotFound},
		"PortForward":               {"pod_sandbox_id", pod, codes.NotFound},
		"CreateContainer":           {"config", pod + `config { metadata { name: "c" } ` + image + "}", codes.NotFound},
		"StartContainer":            {"container_id", container, codes.NotFound},
		"StopContainer":             {"container_id", container, codes.OK},
		"RemoveContainer":           {"container_id", container, codes.OK},
		"ContainerStatus":           {"container_id", container, codes.NotFound},
		"ContainerStats":            {"container_id", container, codes.NotFound},
		"UpdateContainerResources":  {"container_id", container, codes.NotFound},
		"ReopenContainerLog":        {"container_id", container, codes.NotFound},
		"Attach":                    {"container_id", container + "stdout: true", codes.NotFound},
		"Exec":                      {"cmd", container + `cmd: "true" stdout: true`, codes.NotFound},
		"ExecSync":                  {"cmd", container + `cmd: "true"`, codes.NotFound},
		"ImageStatus":               {"image", image, codes.OK},
		"RemoveImage":               {"image", image, codes.OK},
		"PullImage":                 {"image", image, codes.NotFound},
	}
	for name, method := range criMethods() {
		request := dynamicpb.NewMessage(method.Input())
		_, err := call(method, request)
		test, known := cases[name]
		switch {
		case strings.HasPrefix(name, "Checkpoint"), name == "RestorePod":
			assertRefusal(t, err, codes.Unimplemented, "checkpoint")
		case !known:
			assert.Fail(t, "an RPC has no case here", name)
		case test.required == "":
			assert.NoError(t, err, name)
		default:
			assertRefusal(t, err, codes.InvalidArgument, test.required)
		}
		if test.absent != "" {
			require.NoError(t, prototext.Unmarshal([]byte(test.absent), request))
			reply, err := call(method, request)
			assert.Equal(t, test.code.String(), status.Code(err).String(), "%s: %v", name, err)
			assert.Zero(t, proto.Size(reply), name)
		}
	}
}

// badField is a change to a sound request, in protobuf's text format, and a word of its refusal.
type badField struct{ change, word string }

func parseChange[M proto.Message](t *testing.T, change string, into M) M {
	t.Helper()
	require.NoError(t, prototext.Unmarshal([]byte(change), into), change)
	return into
}

func TestInputThatNoPodCanHave(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := useInParallel(t)
	security := func(fields string) string { return "linux { security_context { " + fields + " } }" }
	for _, bad := range []badField{
		{`hostname: "` + strings.Repeat("h", 65) + `"`, "hostname"},
		{`hostname: "two\nlines"`, "hostname"},
		{`metadata { name: "nul\0" }`, "metadata.name"},
		{`dns_config { searches: "a\nnameserver 127.0.0.2" }`, "dns_config"},
		{`port_mappings { container_port: 80 host_port: 65536 }`, "host_port"},
		{`port_mappings { container_port: -1 }`, "container_port"},
		{`port_mappings { container_port: 80 protocol: 9 }`, "protocol"},
		{`linux { overhead { cpu_shares: -1 } }`, "overhead.cpu_shares"},
		{security(`run_as_user { value: -1 }`), "run_as_user"},
		{security(`supplemental_groups: 4294967296`), "supplemental_groups"},
		{security(`namespace_options { pid: TARGET }`), "pid"},
		{security(`namespace_options { network: 9 }`), "network"},
		{security(`namespace_options { userns_options { mode: POD } }`), "userns_options"},
		{security(`seccomp { profile_type: Localhost }`), "localhost_ref"},
	} {
		config := n.PodConfig(withPodConfig(parseChange(t, bad.change, &runtimeapi.PodSandboxConfig{})))
		_, err := n.TryRunPod(config, "")
		assertRefusal(t, err, codes.InvalidArgument, bad.word)
		assert.Empty(t, listedPodIDs(t, n.Client, &runtimeapi.PodSandboxFilter{LabelSelector: config.GetLabels()}), bad.change)
	}
	assertRefusal(t, runPodError(n.Client, func(config *runtimeapi.PodSandboxConfig) { config.Metadata.Uid = "" }), codes.InvalidArgument, "metadata.uid")
	assertRefusal(t, runPodError(n.Client, withPodConfig(&runtimeapi.PodSandboxConfig{Windows: &runtimeapi.WindowsPodSandboxConfig{}})), codes.Unimplemented, "windows")
}

func TestInputThatNoContainerCanHave(t *testing.T) {
	n := useInParallel(t)
	dir := t.TempDir()
	pod := n.RunPod(withPodConfig(&runtimeapi.PodSandboxConfig{LogDirectory: dir + "/logs"}))
	security := func(fields string) string { return "linux { security_context { " + fields + " } }" }
	resources := func(fields string) string { return "linux { resources { " + fields + " } }" }
	mount := func(fields string) string { return fmt.Sprintf("mounts { host_path: %q %s }", dir, fields) }
	for _, bad := range []badField{
		{`args: "nul\0"`, "args"},
		{`envs { key: "A=B" }`, "envs"},
		{`envs { key: "A" value: "nul\0" }`, "envs"},
		{`log_path: "../escaped.log"`, "log_path"},
		{`stop_signal: 999`, "stop_signal"},
		{mount(``), "container_path"},
		{mount(`container_path: "/"`), "container_path"},
		{mount(`container_path: "/data" propagation: 9`), "propagation"},
		{mount(`container_path: "/data" recursive_read_only: true`), "recursive_read_only"},
		{mount(`container_path: "/data" recursive_read_only: true readonly: true propagation: PROPAGATION_HOST_TO_CONTAINER`), "recursive_read_only"},
		{mount(`container_path: "/data" mount_options: "remount"`), "mount_options"},
		{mount(`container_path: "/data" image_sub_path: "sub"`), "image_sub_path"},
		{mount(`container_path: "/data" readonly: true image { image: "` + testbed.BusyboxImage + `" }`), "host_path"},
		{mount(`container_path: "/data" uidMappings { length: 1 }`), "gidMappings"},
		{`mounts { container_path: "/data" }`, "host_path"},
		{`mounts { container_path: "/data" host_path: "etc" }`, "host_path"},
		{fmt.Sprintf(`devices { host_path: %q permissions: "x" }`, dir), "permissions"},
		{resources(`memory_limit_in_bytes: -2`), "memory_limit_in_bytes"},
		{resources(`memory_limit_in_bytes: 67108864 memory_swap_limit_in_bytes: 33554432`), "memory_swap_limit_in_bytes"},
		{resources(`memory_swap_limit_in_bytes: 33554432`), "memory_swap_limit_in_bytes"},
		{resources(`cpu_period: 1`), "cpu_period"},
		{resources(`cpu_quota: 1`), "cpu_quota"},
		{resources(`oom_score_adj: 1001`), "oom_score_adj"},
		{resources(`cpuset_cpus: "first"`), "cpuset_cpus"},
		{resources(`hugepage_limits { page_size: "large" }`), "page_size"},
		{resources(`unified { key: "no dot" }`), "unified"},
		{security(`privileged: true`), "privileged"},
		{security(`run_as_user { value: 1 } run_as_username: "root"`), "run_as_username"},
		{security(`run_as_user { value: 4294967296 }`), "run_as_user"},
		{security(`supplemental_groups_policy: 9`), "supplemental_groups_policy"},
		{security(`masked_paths: "relative"`), "masked_paths"},
		{security(`namespace_options { network: NODE }`), "namespace_options.network"},
		{security(`namespace_options { ipc: CONTAINER }`), "namespace_options.ipc"},
		{security(`seccomp { profile_type: 9 }`), "profile_type"},
	} {
		assertRefusal(t, createError(pod, withConfig(parseChange(t, bad.change, &runtimeapi.ContainerConfig{}))), codes.InvalidArgument, bad.word)
	}
	assertRefusal(t, createError(pod, withConfig(&runtimeapi.ContainerConfig{Windows: &runtimeapi.WindowsContainerConfig{}})), codes.Unimplemented, "windows")

	absent := testbed.RegistryHost + "/never:pulled"
	_, err := n.Runtime.CreateContainer(t.Context(), &runtimeapi.CreateContainerRequest{PodSandboxId: pod.ID, Config: pod.ContainerConfig(testbed.Image(absent))})
	assertRefusal(t, err, codes.NotFound, absent)

	assert.Empty(t, listedContainerIDs(t, n.Client, &runtimeapi.ContainerFilter{PodSandboxId: pod.ID}))
	assert.Subset(t, []string{pod.ID}, containersInDaemon(n, pod.Config))
}
