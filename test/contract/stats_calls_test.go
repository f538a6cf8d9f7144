package contract

import (
	"context"
	"errors"
	"io"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// statsReceive gathers the items of every reply on a stream.
func statsReceive[Reply, Item any](t *testing.T, stream grpc.ServerStreamingClient[Reply], items func(*Reply) []Item) []Item {
	t.Helper()
	var all []Item
	for {
		reply, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return all
		}
		require.NoError(t, err)
		all = append(all, items(reply)...)
	}
}

func statsIDs[Stats interface{ GetAttributes() Attributes }, Attributes interface{ GetId() string }](all []Stats) []string {
	ids := map[string]bool{}
	for _, stats := range all {
		ids[stats.GetAttributes().GetId()] = true
	}
	return slices.Collect(maps.Keys(ids))
}

func TestStatsListsAndStreams(t *testing.T) {
	testbed.SameOnEveryStack(t)
	t.Parallel()
	n := testbed.Use(t)
	pod, other := n.RunPod(), n.RunPod()
	first, second, stranger := pod.Start(), pod.Start(), other.Start()
	byPod := map[string]string{"io.kubernetes.pod.uid": pod.Config.GetMetadata().GetUid()}

	for filter, want := range map[*runtimeapi.ContainerStatsFilter][]string{
		{Id: first.ID[:16]}:                     {first.ID},
		{PodSandboxId: other.ID}:                {stranger.ID},
		{LabelSelector: byPod}:                  {first.ID, second.ID},
		{Id: stranger.ID, PodSandboxId: pod.ID}: nil,
	} {
		list, err := n.Runtime.ListContainerStats(t.Context(), &runtimeapi.ListContainerStatsRequest{Filter: filter})
		require.NoError(t, err)
		assert.ElementsMatch(t, want, statsIDs(list.GetStats()), filter)
		stream, err := n.Runtime.StreamContainerStats(t.Context(), &runtimeapi.StreamContainerStatsRequest{Filter: filter})
		require.NoError(t, err)
		assert.ElementsMatch(t, want, statsIDs(statsReceive(t, stream, (*runtimeapi.StreamContainerStatsResponse).GetContainerStats)), filter)
	}
	for filter, want := range map[*runtimeapi.PodSandboxStatsFilter][]string{
		{Id: other.ID[:16]}:                  {other.ID},
		{LabelSelector: byPod}:               {pod.ID},
		{Id: other.ID, LabelSelector: byPod}: nil,
	} {
		list, err := n.Runtime.ListPodSandboxStats(t.Context(), &runtimeapi.ListPodSandboxStatsRequest{Filter: filter})
		require.NoError(t, err)
		assert.ElementsMatch(t, want, statsIDs(list.GetStats()), filter)
		stream, err := n.Runtime.StreamPodSandboxStats(t.Context(), &runtimeapi.StreamPodSandboxStatsRequest{Filter: filter})
		require.NoError(t, err)
		assert.ElementsMatch(t, want, statsIDs(statsReceive(t, stream, (*runtimeapi.StreamPodSandboxStatsResponse).GetPodSandboxStats)), filter)
	}

	attributes := statsOf(t, n.Client, first).GetAttributes()
	assert.Equal(t, first.Config.GetMetadata().GetName(), attributes.GetMetadata().GetName())
	assert.Equal(t, first.Config.GetLabels(), attributes.GetLabels())

	absent := strings.Repeat("0", 64)
	_, err := n.Runtime.ContainerStats(t.Context(), &runtimeapi.ContainerStatsRequest{ContainerId: absent})
	assert.Equal(t, codes.NotFound, status.Code(err))
	_, err = n.Runtime.PodSandboxStats(t.Context(), &runtimeapi.PodSandboxStatsRequest{PodSandboxId: absent})
	assert.Equal(t, codes.NotFound, status.Code(err))
}

// statsScrape makes each call that a kubelet makes for its figures.
func statsScrape(ctx context.Context, client *testbed.Client) error {
	_, containersErr := client.Runtime.ListContainerStats(ctx, &runtimeapi.ListContainerStatsRequest{})
	_, podsErr := client.Runtime.ListPodSandboxStats(ctx, &runtimeapi.ListPodSandboxStatsRequest{})
	_, metricsErr := client.Runtime.ListPodSandboxMetrics(ctx, &runtimeapi.ListPodSandboxMetricsRequest{})
	_, imagesErr := client.Images.ImageFsInfo(ctx, &runtimeapi.ImageFsInfoRequest{})
	return errors.Join(containersErr, podsErr, metricsErr, imagesErr)
}

func TestStatsNeverAskTheDaemon(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	c := n.RunPod().Start()
	n.Daemon.Freeze()
	require.NoError(t, statsScrape(t.Context(), n.Client))
	assert.Positive(t, statsOf(t, n.Client, c).GetCpu().GetUsageCoreNanoSeconds().GetValue())
	assert.Positive(t, statsOfPod(t, n.Client, c.Pod).GetMemory().GetWorkingSetBytes().GetValue())
}

func TestStatsListsOutliveVanishingPods(t *testing.T) {
	n := testbed.Use(t)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var scraper errgroup.Group
	scraper.Go(func() error {
		for ctx.Err() == nil {
			if err := statsScrape(t.Context(), n.Client); err != nil {
				return err
			}
		}
		return nil
	})
	for range 3 {
		pod := n.RunPod()
		pod.Start()
		pod.Start(testbed.Command("true"))
		pod.Stop()
		pod.Remove()
	}
	stop()
	require.NoError(t, scraper.Wait())
}
