package contract

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

const containerdKindLabel = "io.cri-containerd.kind"

func containerdListedIDs(t *testing.T, client *testbed.Client) (ids []string) {
	t.Helper()
	pods, err := client.Runtime.ListPodSandbox(t.Context(), &runtimeapi.ListPodSandboxRequest{})
	require.NoError(t, err)
	containers, err := client.Runtime.ListContainers(t.Context(), &runtimeapi.ListContainersRequest{})
	require.NoError(t, err)
	for _, pod := range pods.GetItems() {
		ids = append(ids, pod.GetId())
	}
	for _, container := range containers.GetContainers() {
		ids = append(ids, container.GetId())
	}
	return ids
}

func TestContainerdPluginAndServerLeaveEachOtherAlone(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "under Docker the server shares no namespace with containerd's CRI plugin")
	n := testbed.Use(t)
	plugin := containerdWithPlugin(n, "--pause=always")
	ours, theirs := n.RunPod().Start(), plugin.RunPod().Start()
	assert.NotContains(t, containerdRecordOf(t, n, ours.ID).Labels, containerdKindLabel)
	assert.NotContains(t, containerdRecordOf(t, n, ours.Pod.ID).Labels, containerdKindLabel)

	// Each looks for containers to adopt or to clean up when it starts.
	n.Containerd.Restart()
	n.Server.Restart()
	plugin.WaitReady()
	assert.ElementsMatch(t, []string{ours.Pod.ID, ours.ID}, containerdListedIDs(t, n.Client))
	assert.ElementsMatch(t, []string{theirs.Pod.ID, theirs.ID}, containerdListedIDs(t, plugin))

	for client, stranger := range map[*testbed.Client]*testbed.Container{n.Client: theirs, plugin: ours} {
		_, err := client.Runtime.ContainerStatus(t.Context(), &runtimeapi.ContainerStatusRequest{ContainerId: stranger.ID})
		assert.Equal(t, codes.NotFound, status.Code(err))
		_, err = client.Runtime.RemoveContainer(t.Context(), &runtimeapi.RemoveContainerRequest{ContainerId: stranger.ID})
		require.NoError(t, err)
		_, err = client.Runtime.RemovePodSandbox(t.Context(), &runtimeapi.RemovePodSandboxRequest{PodSandboxId: stranger.Pod.ID})
		require.NoError(t, err)
		assert.Equal(t, "alive\n", stranger.Sh("echo alive"))
	}
	assert.Equal(t, theirs.Status().GetImageRef(), ours.Status().GetImageRef(), "both share one image store")
}

func TestContainerdKindLabelIsOursToSet(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "the label is that of containerd's CRI plugin")
	n := testbed.Use(t)
	container := n.RunPod().Start()
	n.WaitPause(container.Pod)
	assert.Equal(t, "sandbox", containerdRecordOf(t, n, container.Pod.ID).Labels[containerdKindLabel])
	assert.Equal(t, "container", containerdRecordOf(t, n, container.ID).Labels[containerdKindLabel])

	n.Server.Reconfigure("--pause=minimal")
	forged := n.RunPod().Start(func(config *runtimeapi.ContainerConfig) {
		config.Labels[containerdKindLabel] = "container"
		config.Labels["containerd.io/restart.status"] = "running"
	})
	labels := containerdRecordOf(t, n, forged.ID).Labels
	assert.NotContains(t, labels, containerdKindLabel)
	assert.NotContains(t, labels, "containerd.io/restart.status")
	assert.Equal(t, "running", forged.Status().GetLabels()["containerd.io/restart.status"])

	n.Server.Reconfigure("--pause=always")
	container = n.RunPod().Start()
	assert.Equal(t, "sandbox", containerdRecordOf(t, n, container.Pod.ID).Labels[containerdKindLabel])
	assert.Equal(t, "container", containerdRecordOf(t, n, container.ID).Labels[containerdKindLabel])
}

// An upgrade of containerd's package can bring back a configuration that has the plugin on.
func TestContainerdPluginTurnedOnLaterLeavesLabelledPodsAlone(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "the label is that of containerd's CRI plugin")
	n := testbed.Use(t)
	container := n.RunPod().Start()
	pause := n.WaitPause(container.Pod)
	n.Containerd.Reconfigure(testbed.DaemonConfig{CRIPlugin: true})
	plugin := n.Connect(testbed.ContainerdSocket)
	plugin.WaitReady()
	assert.Empty(t, containerdListedIDs(t, plugin))
	assert.Equal(t, "alive\n", container.Sh("echo alive"))
	assert.Equal(t, pause, n.WaitPause(container.Pod))
}
