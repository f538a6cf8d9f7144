package contract

import (
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

var (
	randomWords   = []string{"", "x", "0", "-1", "a b", "a=b,c:d", "ü", "%s", "nul\x00", "two\nlines", strings.Repeat("long", 300)}
	randomNumbers = []int64{math.MinInt64, math.MinInt32, -1, 0, 1, 2, 1000, 65536, 64 << 20, math.MaxInt32, math.MaxInt64}
)

// requestScrambler sets fields of a request at random. Fields that name something on the node draw
// from their own lists, so that no request reaches beyond what the test has made.
type requestScrambler struct {
	random *rand.Rand
	texts  map[protoreflect.Name][]string
}

func pickOne[T any](random *rand.Rand, choices []T) T { return choices[random.IntN(len(choices))] }

func (s requestScrambler) scramble(message protoreflect.Message) {
	fields := message.Descriptor().Fields()
	if fields.Len() == 0 {
		return
	}
	field := fields.Get(s.random.IntN(fields.Len()))
	// Most of a request's fields lie under these two.
	for _, name := range []protoreflect.Name{"config", "linux"} {
		if deep := fields.ByName(name); deep != nil && s.random.IntN(2) == 0 {
			field = deep
		}
	}
	switch {
	case field.Name() == "privileged", field.Name() == "timeout", field.Name() == "cgroup_parent":
	case s.random.IntN(10) == 0:
		message.Clear(field)
	case field.IsMap():
		message.Mutable(field).Map().Set(s.scalar(field.Name(), field.MapKey()).MapKey(), s.scalar("", field.MapValue()))
	case field.IsList() && field.Message() != nil:
		item := message.Mutable(field).List().AppendMutable().Message()
		for range 4 {
			s.scramble(item)
		}
	case field.IsList():
		message.Mutable(field).List().Append(s.scalar(field.Name(), field))
	case field.Message() != nil:
		s.scramble(message.Mutable(field).Message())
	default:
		message.Set(field, s.scalar(field.Name(), field))
	}
}

func (s requestScrambler) scalar(name protoreflect.Name, field protoreflect.FieldDescriptor) protoreflect.Value {
	words, listed := s.texts[name]
	if !listed {
		words = randomWords
	}
	word, number := pickOne(s.random, words), pickOne(s.random, randomNumbers)
	return map[protoreflect.Kind]protoreflect.Value{
		protoreflect.StringKind: protoreflect.ValueOfString(word),
		protoreflect.BytesKind:  protoreflect.ValueOfBytes([]byte(word)),
		protoreflect.BoolKind:   protoreflect.ValueOfBool(s.random.IntN(2) == 0),
		protoreflect.EnumKind:   protoreflect.ValueOfEnum(protoreflect.EnumNumber(s.random.IntN(6) - 1)),
		protoreflect.Int32Kind:  protoreflect.ValueOfInt32(int32(number)),
		protoreflect.Int64Kind:  protoreflect.ValueOfInt64(number),
		protoreflect.Uint32Kind: protoreflect.ValueOfUint32(uint32(number)),
		protoreflect.Uint64Kind: protoreflect.ValueOfUint64(uint64(number)),
	}[field.Kind()]
}

func TestInputAtRandomIsNeverAnInternalError(t *testing.T) {
	n := testbed.Use(t)
	server := n.NewServer()
	call, methods := newAnyMethodCaller(t, server.Client), criMethods()
	dir := directoryWith(t, map[string]string{"dir/file": "", "file": "{}"})
	image := n.Registry.Push("random:input", testbed.ImageSpec{}).Ref
	pod, bystander := server.RunPod(), server.RunPod().Start()
	subject := pod.Start()

	paths := []string{"", dir + "/dir", dir + "/file", dir + "/missing", dir + "/file/below", driverlessDevice(t, dir+"/device", 1)}
	addresses := []string{"", "127.0.0.1", "::1", "127.0.0.1.1"}
	images := []string{"", image, image + "-absent", testbed.RegistryHost + "/Not Valid"}
	scrambler := requestScrambler{random: rand.New(rand.NewPCG(1, 2)), texts: map[protoreflect.Name][]string{
		"host_path": paths, "log_directory": paths, "localhost_ref": paths, "location": paths, "output_path": paths, "checkpoint_path": paths,
		"container_path": {"", "/data", "/data/below", "data", "/a:b,c d"}, "working_dir": {"", "/data", "data", "/bin/sh"},
		"host_ip": addresses, "servers": addresses, "server_address": {"", testbed.RegistryHost},
		"image": images, "user_specified_image": images, "image_ref": images,
		"runtime_handler": {"", testbed.CrunHandler, "x"},
		"sysctls":         {"", "net.ipv4.no_such_setting", "x"},
		"unified":         {"", "memory.high", "memory.no_such_file"},
		// A prefix could name the bystander.
		"pod_sandbox_id": {"", absentObjectID, subject.ID}, "container_id": {"", absentObjectID, pod.ID}, "target_id": {"", absentObjectID, subject.ID},
	}}

	answers := map[codes.Code]int{}
	try := func(name string, request proto.Message) (id string) {
		for range 1 + scrambler.random.IntN(3) {
			scrambler.scramble(request.ProtoReflect())
		}
		reply, err := call(methods[name], request)
		answers[status.Code(err)]++
		assert.NotContains(t, []codes.Code{codes.Internal, codes.Unavailable, codes.DeadlineExceeded}, status.Code(err), "%s %v: %v", name, request, err)
		if created := name == "RunPodSandbox" || name == "CreateContainer"; !created || err != nil {
			return ""
		}
		return reply.Get(reply.Descriptor().Fields().Get(0)).String()
	}

	for range 30 {
		config := server.PodConfig()
		if id := try("RunPodSandbox", &runtimeapi.RunPodSandboxRequest{Config: config}); id != "" {
			server.AdoptPod(id, config).Remove()
		}
	}
	for range 80 {
		if id := try("CreateContainer", &runtimeapi.CreateContainerRequest{PodSandboxId: pod.ID, Config: pod.ContainerConfig(testbed.Command("true"))}); id != "" {
			_, err := server.Runtime.StartContainer(t.Context(), &runtimeapi.StartContainerRequest{ContainerId: id})
			assert.NotEqual(t, codes.Internal, status.Code(err), "%v", err)
			pod.AdoptContainer(id, nil).Remove()
		}
	}
	// In this order the calls that end the subject come late.
	names := slices.SortedFunc(maps.Keys(methods), func(a, b string) int {
		ends := func(name string) bool { return strings.HasPrefix(name, "Stop") || strings.HasPrefix(name, "Remove") }
		return strings.Compare(fmt.Sprint(ends(a), a), fmt.Sprint(ends(b), b))
	})
	for _, name := range names {
		for range 10 {
			request := dynamicpb.NewMessage(methods[name].Input())
			for field, id := range map[protoreflect.Name]string{"pod_sandbox_id": pod.ID, "container_id": subject.ID} {
				if field := request.Descriptor().Fields().ByName(field); field != nil {
					request.Set(field, protoreflect.ValueOfString(id))
				}
			}
			try(name, request)
		}
	}

	require.Positive(t, answers[codes.OK])
	require.Positive(t, answers[codes.InvalidArgument])
	assert.Equal(t, "unharmed\n", bystander.Sh("echo unharmed"))
	assert.NotContains(t, server.Log(), "panic")
}
