package rpc

import (
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestListsDecodeToWhatWasSent(t *testing.T) {
	codec := newListCodec()
	pods, containers := &runtimeapi.ListPodSandboxResponse{}, &runtimeapi.ListContainersResponse{}
	for i := range 40 {
		for _, reply := range []proto.Message{pods, containers} {
			require.Equal(t, 1, reply.ProtoReflect().Descriptor().Fields().Len(), "the codec would drop a further field")
			encoded, err := codec.Marshal(reply)
			require.NoError(t, err)
			decoded := reply.ProtoReflect().New().Interface()
			require.NoError(t, codec.Unmarshal(encoded, decoded))
			encoded.Free()
			require.True(t, proto.Equal(reply, decoded), "with %d items", i)
		}
		labels := map[string]string{"text": strings.Repeat("é", i*i*i)}
		pods.Items = append(pods.Items, &runtimeapi.PodSandbox{Id: strconv.Itoa(i), Labels: labels})
		containers.Containers = append(containers.Containers, &runtimeapi.Container{Id: strconv.Itoa(i), Labels: labels})
		// The same container in a new state.
		containers.Containers[0] = &runtimeapi.Container{Id: "0", CreatedAt: int64(i)}
	}
}

func TestEncodingsGoWithTheirItems(t *testing.T) {
	codec, kept := newListCodec(), &runtimeapi.Container{Id: "kept"}
	for range 100 {
		_, err := codec.Marshal(&runtimeapi.ListContainersResponse{Containers: []*runtimeapi.Container{kept, {Id: "replaced"}}})
		require.NoError(t, err)
	}
	assert.Eventually(t, func() bool {
		runtime.GC()
		held := 0
		for range codec.containers.byItem.Range {
			held++
		}
		return held == 1
	}, time.Minute, time.Millisecond)
	runtime.KeepAlive(kept)
}
