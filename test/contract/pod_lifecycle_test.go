package contract

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func TestPodLifecycle(t *testing.T) {
	n := useInParallel(t)
	before := time.Now().UnixNano()
	pod := n.RunPod(withPodConfig(&runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Attempt: 3}, Annotations: map[string]string{"note": "a \"b\"\nc"},
	}))
	assert.Regexp(t, `^[0-9a-f]{64}$`, pod.ID)
	ready := pod.Status()
	assert.Equal(t, runtimeapi.PodSandboxState_SANDBOX_READY, ready.GetState())
	assertSameMessage(t, pod.Config.GetMetadata(), ready.GetMetadata())
	assertSameMessage(t, pod.Config.GetLinux().GetSecurityContext().GetNamespaceOptions(), ready.GetLinux().GetNamespaces().GetOptions())
	assert.Equal(t, pod.Config.GetLabels(), ready.GetLabels())
	assert.Equal(t, pod.Config.GetAnnotations(), ready.GetAnnotations())
	assert.IsNonDecreasing(t, []int64{before, ready.GetCreatedAt(), time.Now().UnixNano()})

	running, created := pod.Start(), pod.Create()
	pid := mainProcess(t, n, running)
	whole, err := n.Runtime.PodSandboxStatus(t.Context(), &runtimeapi.PodSandboxStatusRequest{PodSandboxId: pod.ID})
	require.NoError(t, err)
	assert.ElementsMatch(t, []string{running.ID, created.ID}, idsOfItems(whole.GetContainersStatuses()))
	assert.Greater(t, whole.GetTimestamp(), ready.GetCreatedAt())
	assert.Empty(t, whole.GetInfo())

	for range 2 {
		pod.Stop()
		assert.Equal(t, runtimeapi.PodSandboxState_SANDBOX_NOTREADY, pod.Status().GetState())
		assert.Equal(t, runtimeapi.ContainerState_CONTAINER_EXITED, running.Status().GetState())
	}
	assert.NoDirExists(t, procPath(pid, ""))
	assert.Zero(t, pauseProcessesOf(pod))
	assertRefusal(t, createError(pod), codes.FailedPrecondition, pod.ID)
	_, err = n.Runtime.StartContainer(t.Context(), &runtimeapi.StartContainerRequest{ContainerId: created.ID})
	assertRefusal(t, err, codes.FailedPrecondition)

	pod.Remove()
	pod.Remove()
	pod.Stop()
	_, err = n.Runtime.PodSandboxStatus(t.Context(), &runtimeapi.PodSandboxStatusRequest{PodSandboxId: pod.ID})
	assertRefusal(t, err, codes.NotFound, pod.ID)
	assert.Empty(t, listedContainerIDs(t, n.Client, &runtimeapi.ContainerFilter{LabelSelector: pod.Config.GetLabels()}))
	assert.Empty(t, containersInDaemon(n, pod.Config))
}

func TestPodRemovedWhileRunningLeavesNothing(t *testing.T) {
	n := testbed.Use(t)
	// The first pod of a node makes what all share.
	first := n.RunPod()
	first.Start()
	first.Remove()
	before := nodeTraces(t, n)

	pod := n.RunPod(testbed.PodPID(runtimeapi.NamespaceMode_POD))
	pid := mainProcess(t, n, pod.Start(withMounts(&runtimeapi.Mount{HostPath: t.TempDir(), ContainerPath: "/data", MountOptions: []string{"noexec"}})))
	pod.Remove()
	assert.NoDirExists(t, procPath(pid, ""))
	assert.Zero(t, pauseProcessesOf(pod))
	assert.Empty(t, containersInDaemon(n, pod.Config))
	assert.Subset(t, before, nodeTraces(t, n))
}

func TestPodAndContainerNamesAreUnique(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	c := pod.Start()

	_, err := n.TryRunPod(pod.Config, "")
	assertRefusal(t, err, codes.AlreadyExists, pod.ID)
	_, err = pod.TryCreate(c.Config)
	assertRefusal(t, err, codes.AlreadyExists, c.ID)

	retried := proto.CloneOf(c.Config)
	retried.Metadata.Attempt++
	_, err = pod.TryCreate(retried)
	require.NoError(t, err, "another attempt is another name")
	c.Remove()
	_, err = pod.TryCreate(c.Config)
	require.NoError(t, err, "a removed container's name is free")

	nextAttempt := proto.CloneOf(pod.Config)
	nextAttempt.Metadata.Attempt++
	next, err := n.TryRunPod(nextAttempt, "")
	require.NoError(t, err)
	_, err = next.TryCreate(c.Config)
	require.NoError(t, err, "a container's name belongs to one sandbox")

	pod.Remove()
	again, err := n.TryRunPod(pod.Config, "")
	require.NoError(t, err, "a removed pod's name is free")
	assert.NotEqual(t, pod.ID, again.ID)
}

// crictl sends no more than this.
func TestPodAndContainerWithTheFewestFields(t *testing.T) {
	n := useInParallel(t)
	pod, err := n.TryRunPod(&runtimeapi.PodSandboxConfig{Metadata: n.PodConfig().GetMetadata()}, "")
	require.NoError(t, err)
	c, err := pod.TryCreate(&runtimeapi.ContainerConfig{
		Metadata: &runtimeapi.ContainerMetadata{Name: "bare"}, Image: &runtimeapi.ImageSpec{Image: testbed.BusyboxImage},
		Command: []string{"sleep", "86400"},
	})
	require.NoError(t, err)
	c.Start()
	hostname, err := os.Hostname()
	require.NoError(t, err)
	assert.Equal(t, hostname+"\n", c.Sh("hostname"))
	assert.Empty(t, c.Status().GetLogPath())
	assert.Empty(t, c.Status().GetLabels())
	assert.Empty(t, pod.Status().GetLabels())
}

func TestPodHasAPauseProcessOnlyWhereNeededWhenAsked(t *testing.T) {
	n := testbed.Use(t)
	n.Server.Reconfigure("--pause=minimal")
	pod := n.RunPod(testbed.PodPID(runtimeapi.NamespaceMode_CONTAINER))
	c := pod.Start()
	time.Sleep(2 * time.Second) // By default a pause container would have begun to start by now.
	if testbed.IsDocker() {
		assert.Equal(t, 1, pauseProcessesOf(pod))
		assert.ElementsMatch(t, []string{pod.ID, c.ID}, containersInDaemon(n, pod.Config))
	} else {
		assert.Zero(t, pauseProcessesOf(pod))
		assert.Equal(t, []string{c.ID}, containersInDaemon(n, pod.Config))
	}

	sharing := pod.Start(func(config *runtimeapi.ContainerConfig) {
		config.Linux.SecurityContext.NamespaceOptions.Pid = runtimeapi.NamespaceMode_POD
	})
	assert.Equal(t, 1, pauseProcessesOf(pod), "a container has asked for the pod's PID namespace")
	assert.Equal(t, "pause\n", sharing.Sh("cat /proc/1/comm"))
}

func TestPodAlwaysHasAPauseProcessWhenAsked(t *testing.T) {
	n := testbed.Use(t)
	n.Server.Reconfigure("--pause=always")
	pod := n.RunPod(testbed.PodPID(runtimeapi.NamespaceMode_CONTAINER))
	c := pod.Start()
	assert.Equal(t, 1, pauseProcessesOf(pod))
	assert.ElementsMatch(t, []string{pod.ID, c.ID}, containersInDaemon(n, pod.Config))
	assert.Equal(t, "sleep\n", c.Sh("cat /proc/1/comm"))
	assert.Equal(t, namespaceLink(t, verbosePod(t, pod, n.Client).PID, "net"), namespaceLink(t, mainProcess(t, n, c), "net"))
	pod.Stop()
	assert.Zero(t, pauseProcessesOf(pod))
}
