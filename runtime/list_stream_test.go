package runtime

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// kubeletsLimit is the size of the largest message that kubelet accepts.
const kubeletsLimit = 16 << 20

// batchRecorder is a stream that keeps what is sent on it.
type batchRecorder[Batch proto.Message] struct {
	grpc.ServerStream
	batches []Batch
}

func (s *batchRecorder[Batch]) Send(batch Batch) error {
	if size := proto.Size(batch); size > kubeletsLimit {
		return fmt.Errorf("a batch of %d bytes is too large for kubelet", size)
	}
	s.batches = append(s.batches, batch)
	return nil
}

// Garbage collection needs the list, so a list that is too large for one reply must not be the only way.
func TestDeadPodsBeyondOneReplyCanBeListed(t *testing.T) {
	const count = 8
	large := map[string]string{"large": strings.Repeat("x", 20<<20/count)}
	onBoth(t, func(t *testing.T, r *rig) {
		var ids []string
		var labels map[string]string
		for i := range count {
			labels = map[string]string{"number": fmt.Sprint(i)}
			id := r.runPod(fmt.Sprint("pod-", i), hostNetwork, func(request *runtimeapi.RunPodSandboxRequest) {
				request.Config.Annotations, request.Config.Labels = large, labels
			})
			r.create(id, "app", sleeper, func(config *runtimeapi.ContainerConfig) { config.Annotations, config.Labels = large, labels })
			require.NoError(t, r.tryStopPod(t.Context(), id))
			ids = append(ids, id)
		}
		require.Greater(t, proto.Size(&runtimeapi.ListPodSandboxResponse{Items: r.pods()}), kubeletsLimit)

		var pods batchRecorder[*runtimeapi.StreamPodSandboxesResponse]
		var containers batchRecorder[*runtimeapi.StreamContainersResponse]
		require.NoError(t, r.service().StreamPodSandboxes(&runtimeapi.StreamPodSandboxesRequest{}, &pods))
		require.NoError(t, r.service().StreamContainers(&runtimeapi.StreamContainersRequest{}, &containers))
		var ofPods, ofContainers []string
		for _, batch := range pods.batches {
			for _, item := range batch.GetPodSandboxes() {
				ofPods = append(ofPods, item.GetId())
			}
		}
		for _, batch := range containers.batches {
			for _, item := range batch.GetContainers() {
				ofContainers = append(ofContainers, item.GetPodSandboxId())
			}
		}
		assert.ElementsMatch(t, ids, ofPods)
		assert.ElementsMatch(t, ids, ofContainers)

		onePod, err := r.service().ListPodSandbox(t.Context(), &runtimeapi.ListPodSandboxRequest{Filter: &runtimeapi.PodSandboxFilter{LabelSelector: labels}})
		require.NoError(t, err)
		require.Len(t, onePod.GetItems(), 1)
		assert.Equal(t, labels, onePod.GetItems()[0].GetLabels())
		itsContainers, err := r.service().ListContainers(t.Context(), &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{LabelSelector: labels}})
		require.NoError(t, err)
		assert.Len(t, itsContainers.GetContainers(), 1)
	})
}
