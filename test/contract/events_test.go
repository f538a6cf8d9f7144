package contract

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

const (
	createdEvent = runtimeapi.ContainerEventType_CONTAINER_CREATED_EVENT
	startedEvent = runtimeapi.ContainerEventType_CONTAINER_STARTED_EVENT
	stoppedEvent = runtimeapi.ContainerEventType_CONTAINER_STOPPED_EVENT
	deletedEvent = runtimeapi.ContainerEventType_CONTAINER_DELETED_EVENT
)

type eventStream = runtimeapi.RuntimeService_GetContainerEventsClient

// subscribeToEvents returns once the server has taken the subscription. The small window makes a reader that stalls felt at once.
func subscribeToEvents(t *testing.T, client *testbed.Client) eventStream {
	t.Helper()
	conn, err := grpc.NewClient("unix://"+client.Socket, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithStaticStreamWindowSize(64<<10))
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 5*testbed.Patience)
	t.Cleanup(func() {
		cancel()
		assert.NoError(t, conn.Close())
	})
	stream, err := runtimeapi.NewRuntimeServiceClient(conn).GetContainerEvents(ctx, &runtimeapi.GetEventsRequest{})
	require.NoError(t, err)
	_, err = stream.Header()
	require.NoError(t, err)
	return stream
}

// expectEvent reads the next event, and returns it with the status that it carries of its container, if any.
func expectEvent(t *testing.T, stream eventStream, id string, kind runtimeapi.ContainerEventType) (*runtimeapi.ContainerEventResponse, *runtimeapi.ContainerStatus) {
	t.Helper()
	event, err := stream.Recv()
	require.NoError(t, err, "waiting for %s of %s", kind, id)
	require.Equal(t, fmt.Sprint(kind, " ", id), fmt.Sprint(event.GetContainerEventType(), " ", event.GetContainerId()))
	// kubelet drops an event that does not say whose it is.
	assert.NotEmpty(t, event.GetPodSandboxStatus().GetMetadata().GetUid())
	assert.Positive(t, event.GetCreatedAt())
	for _, status := range event.GetContainersStatuses() {
		if status.GetId() == id {
			return event, status
		}
	}
	return event, nil
}

func TestEventsFollowAPodsLife(t *testing.T) {
	n := testbed.Use(t)
	streams := []eventStream{subscribeToEvents(t, n.Client), subscribeToEvents(t, n.Client)}
	pod := n.RunPod()
	brief := pod.Start(testbed.Shell("exit 7"))
	brief.WaitExit()
	brief.Remove()
	failed, err := pod.TryStart(testbed.Command("/no/such/program"))
	require.Error(t, err)
	failed.Remove()
	lasting := pod.Start()
	for range 2 {
		pod.Stop()
	}
	pod.Remove()
	next := n.RunPod(testbed.HostNetwork)

	for _, stream := range streams {
		expectEvent(t, stream, pod.ID, createdEvent)
		event, _ := expectEvent(t, stream, pod.ID, startedEvent)
		assert.Equal(t, runtimeapi.PodSandboxState_SANDBOX_READY, event.GetPodSandboxStatus().GetState())
		assert.NotEmpty(t, event.GetPodSandboxStatus().GetNetwork().GetIp())

		_, status := expectEvent(t, stream, brief.ID, createdEvent)
		require.NotNil(t, status)
		assert.Equal(t, runtimeapi.ContainerState_CONTAINER_CREATED, status.GetState())
		expectEvent(t, stream, brief.ID, startedEvent)
		_, status = expectEvent(t, stream, brief.ID, stoppedEvent)
		assert.Equal(t, runtimeapi.ContainerState_CONTAINER_EXITED, status.GetState())
		assert.EqualValues(t, 7, status.GetExitCode())
		_, status = expectEvent(t, stream, brief.ID, deletedEvent)
		assert.Nil(t, status)

		expectEvent(t, stream, failed.ID, createdEvent)
		_, status = expectEvent(t, stream, failed.ID, stoppedEvent)
		assert.Equal(t, "StartError", status.GetReason())
		expectEvent(t, stream, failed.ID, deletedEvent)

		expectEvent(t, stream, lasting.ID, createdEvent)
		_, status = expectEvent(t, stream, lasting.ID, startedEvent)
		assert.Equal(t, runtimeapi.ContainerState_CONTAINER_RUNNING, status.GetState())
		expectEvent(t, stream, lasting.ID, stoppedEvent)
		event, _ = expectEvent(t, stream, pod.ID, stoppedEvent)
		assert.Equal(t, runtimeapi.PodSandboxState_SANDBOX_NOTREADY, event.GetPodSandboxStatus().GetState())
		expectEvent(t, stream, lasting.ID, deletedEvent)
		expectEvent(t, stream, pod.ID, deletedEvent)
		expectEvent(t, stream, next.ID, createdEvent)
	}
}

func TestEventsEndWithTheServer(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	stream := subscribeToEvents(t, n.Client)
	n.Server.Restart()
	_, err := stream.Recv()
	assertRefusal(t, err, codes.Unavailable)
}

func TestEventsOfAStalledSubscriberDelayNoOtherAndHaveNoGap(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	stalled, prompt := subscribeToEvents(t, n.Client), subscribeToEvents(t, n.Client)
	life := []runtimeapi.ContainerEventType{createdEvent, startedEvent, stoppedEvent, deletedEvent}
	// Only pods with no container at all are quick enough to pass the server's backlog of 2048 events.
	pods, overflows := 540, !testbed.IsDocker()
	if !overflows {
		pods = 4
	}
	config := n.PodConfig(testbed.HostNetwork, withPodConfig(&runtimeapi.PodSandboxConfig{Annotations: map[string]string{"bulk": strings.Repeat("x", 32<<10)}}))
	var ids []string
	for range pods {
		pod, err := n.TryRunPod(config, "")
		require.NoError(t, err)
		pod.Stop()
		pod.Remove()
		for _, kind := range life {
			expectEvent(t, prompt, pod.ID, kind)
			ids = append(ids, pod.ID)
		}
	}

	for i, id := range ids {
		event, err := stalled.Recv()
		if err != nil && overflows {
			assertRefusal(t, err, codes.ResourceExhausted, "behind")
			return
		}
		require.NoError(t, err)
		require.Equal(t, fmt.Sprint(life[i%len(life)], " ", id), fmt.Sprint(event.GetContainerEventType(), " ", event.GetContainerId()))
	}
	assert.False(t, overflows, "the stream of a subscriber that fell behind was not ended")
}
