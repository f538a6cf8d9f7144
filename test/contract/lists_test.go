package contract

import (
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func idsOfItems[T interface{ GetId() string }](items []T) (ids []string) {
	for _, item := range items {
		ids = append(ids, item.GetId())
	}
	return ids
}

func idsOfStats[A interface{ GetId() string }, T interface{ GetAttributes() A }](items []T) (ids []string) {
	for _, item := range items {
		ids = append(ids, item.GetAttributes().GetId())
	}
	return ids
}

// streamedItems reads a stream to its end. CRI forbids an empty batch.
func streamedItems[Response, Item any](t *testing.T, stream grpc.ServerStreamingClient[Response], batch func(*Response) []Item) (items []Item) {
	t.Helper()
	for {
		response, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return items
		}
		require.NoError(t, err)
		assert.NotEmpty(t, batch(response))
		items = append(items, batch(response)...)
	}
}

func streamedPodIDs(t *testing.T, client *testbed.Client, filter *runtimeapi.PodSandboxFilter) []string {
	t.Helper()
	stream, err := client.Runtime.StreamPodSandboxes(t.Context(), &runtimeapi.StreamPodSandboxesRequest{Filter: filter})
	require.NoError(t, err)
	return idsOfItems(streamedItems(t, stream, (*runtimeapi.StreamPodSandboxesResponse).GetPodSandboxes))
}

func streamedContainerIDs(t *testing.T, client *testbed.Client, filter *runtimeapi.ContainerFilter) []string {
	t.Helper()
	stream, err := client.Runtime.StreamContainers(t.Context(), &runtimeapi.StreamContainersRequest{Filter: filter})
	require.NoError(t, err)
	return idsOfItems(streamedItems(t, stream, (*runtimeapi.StreamContainersResponse).GetContainers))
}

func listedPodIDs(t *testing.T, client *testbed.Client, filter *runtimeapi.PodSandboxFilter) []string {
	t.Helper()
	response, err := client.Runtime.ListPodSandbox(t.Context(), &runtimeapi.ListPodSandboxRequest{Filter: filter})
	require.NoError(t, err)
	return idsOfItems(response.GetItems())
}

func listedContainerIDs(t *testing.T, client *testbed.Client, filter *runtimeapi.ContainerFilter) []string {
	t.Helper()
	response, err := client.Runtime.ListContainers(t.Context(), &runtimeapi.ListContainersRequest{Filter: filter})
	require.NoError(t, err)
	return idsOfItems(response.GetContainers())
}

func TestListsAndTheirStreamsAreFiltered(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := useInParallel(t)
	ours, web := map[string]string{"test": t.Name()}, map[string]string{"test": t.Name(), "tier": "web"}
	ready := n.RunPod(withPodConfig(&runtimeapi.PodSandboxConfig{Labels: web}))
	stopped := n.RunPod(withPodConfig(&runtimeapi.PodSandboxConfig{Labels: ours}))
	created, running, exited := ready.Create(), ready.Start(), stopped.Start()
	stopped.Stop()

	podState := func(state runtimeapi.PodSandboxState) *runtimeapi.PodSandboxStateValue {
		return &runtimeapi.PodSandboxStateValue{State: state}
	}
	for filter, want := range map[*runtimeapi.PodSandboxFilter][]string{
		{LabelSelector: ours}: {ready.ID, stopped.ID},
		{LabelSelector: web}:  {ready.ID},
		{LabelSelector: map[string]string{"test": t.Name(), "tier": ""}}:                    nil,
		{LabelSelector: ours, State: podState(runtimeapi.PodSandboxState_SANDBOX_READY)}:    {ready.ID},
		{LabelSelector: ours, State: podState(runtimeapi.PodSandboxState_SANDBOX_NOTREADY)}: {stopped.ID},
		{Id: stopped.ID}:                     {stopped.ID},
		{Id: stopped.ID, LabelSelector: web}: nil,
		{Id: running.ID}:                     nil,
		{Id: absentObjectID}:                 nil,
	} {
		assert.ElementsMatch(t, want, listedPodIDs(t, n.Client, filter), "%v", filter)
		assert.ElementsMatch(t, want, streamedPodIDs(t, n.Client, filter), "%v", filter)
	}

	state := func(state runtimeapi.ContainerState) *runtimeapi.ContainerStateValue {
		return &runtimeapi.ContainerStateValue{State: state}
	}
	for filter, want := range map[*runtimeapi.ContainerFilter][]string{
		{LabelSelector: ours}:    {created.ID, running.ID, exited.ID},
		{LabelSelector: web}:     {created.ID, running.ID},
		{PodSandboxId: ready.ID}: {created.ID, running.ID},
		{LabelSelector: ours, State: state(runtimeapi.ContainerState_CONTAINER_CREATED)}:    {created.ID},
		{PodSandboxId: ready.ID, State: state(runtimeapi.ContainerState_CONTAINER_RUNNING)}: {running.ID},
		{LabelSelector: ours, State: state(runtimeapi.ContainerState_CONTAINER_EXITED)}:     {exited.ID},
		{Id: exited.ID}:                         {exited.ID},
		{Id: exited.ID, PodSandboxId: ready.ID}: nil,
		{Id: ready.ID}:                          nil,
		{PodSandboxId: absentObjectID}:          nil,
	} {
		assert.ElementsMatch(t, want, listedContainerIDs(t, n.Client, filter), "%v", filter)
		assert.ElementsMatch(t, want, streamedContainerIDs(t, n.Client, filter), "%v", filter)
	}

	listed, err := n.Runtime.ListContainers(t.Context(), &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{Id: running.ID}})
	require.NoError(t, err)
	item, status := listed.GetContainers()[0], running.Status()
	assertSameMessage(t, &runtimeapi.Container{
		Id: running.ID, PodSandboxId: ready.ID, Metadata: status.GetMetadata(), State: status.GetState(), CreatedAt: status.GetCreatedAt(),
		Image: item.GetImage(), ImageRef: item.GetImageRef(), ImageId: status.GetImageId(),
		Labels: running.Config.GetLabels(), Annotations: running.Config.GetAnnotations(),
	}, item)
	// kubelet's image collector keeps an image that a listed container names in either way.
	for _, name := range []string{item.GetImage().GetImage(), item.GetImageRef()} {
		image, err := n.Images.ImageStatus(t.Context(), &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: name}})
		require.NoError(t, err)
		assert.Equal(t, status.GetImageId(), image.GetImage().GetId())
	}
}

func TestListsTooLargeForOneMessageAreStreamed(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	ours, bulk := map[string]string{"test": t.Name()}, map[string]string{"bulk": strings.Repeat("x", 3<<20)}
	var pods, containers []string
	for range 6 {
		pod := n.RunPod(testbed.HostNetwork, withPodConfig(&runtimeapi.PodSandboxConfig{Labels: ours, Annotations: bulk}))
		pods, containers = append(pods, pod.ID), append(containers, pod.Start(withConfig(&runtimeapi.ContainerConfig{Annotations: bulk})).ID)
	}
	_, err := n.Runtime.ListPodSandbox(t.Context(), &runtimeapi.ListPodSandboxRequest{})
	assertRefusal(t, err, codes.ResourceExhausted)
	assert.Equal(t, pods[:1], listedPodIDs(t, n.Client, &runtimeapi.PodSandboxFilter{Id: pods[0]}))

	assert.ElementsMatch(t, pods, streamedPodIDs(t, n.Client, &runtimeapi.PodSandboxFilter{LabelSelector: ours}))
	assert.ElementsMatch(t, containers, streamedContainerIDs(t, n.Client, &runtimeapi.ContainerFilter{LabelSelector: ours}))

	containerStats, err := n.Runtime.StreamContainerStats(t.Context(), &runtimeapi.StreamContainerStatsRequest{Filter: &runtimeapi.ContainerStatsFilter{LabelSelector: ours}})
	require.NoError(t, err)
	assert.ElementsMatch(t, containers, idsOfStats(streamedItems(t, containerStats, (*runtimeapi.StreamContainerStatsResponse).GetContainerStats)))

	podStats, err := n.Runtime.StreamPodSandboxStats(t.Context(), &runtimeapi.StreamPodSandboxStatsRequest{Filter: &runtimeapi.PodSandboxStatsFilter{LabelSelector: ours}})
	require.NoError(t, err)
	assert.ElementsMatch(t, pods, idsOfStats(streamedItems(t, podStats, (*runtimeapi.StreamPodSandboxStatsResponse).GetPodSandboxStats)))

	metrics, err := n.Runtime.StreamPodSandboxMetrics(t.Context(), &runtimeapi.StreamPodSandboxMetricsRequest{})
	require.NoError(t, err)
	var measured []string
	for _, item := range streamedItems(t, metrics, (*runtimeapi.StreamPodSandboxMetricsResponse).GetPodSandboxMetrics) {
		measured = append(measured, item.GetPodSandboxId())
	}
	assert.Subset(t, measured, pods)

	n.Pull(testbed.PauseImage) // Or a running pod could have it pulled between the two lists.
	listed, err := n.Images.ListImages(t.Context(), &runtimeapi.ListImagesRequest{})
	require.NoError(t, err)
	assert.Contains(t, idsOfItems(listed.GetImages()), n.Pull(testbed.BusyboxImage))
	images, err := n.Images.StreamImages(t.Context(), &runtimeapi.StreamImagesRequest{})
	require.NoError(t, err)
	assert.ElementsMatch(t, idsOfItems(listed.GetImages()), idsOfItems(streamedItems(t, images, (*runtimeapi.StreamImagesResponse).GetImages)))
}
