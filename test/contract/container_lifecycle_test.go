package contract

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// longGrace outlasts the testbed's patience, so a stop that returns did not wait for it.
const longGrace = 3600

func TestContainerLifecycle(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	imageID := n.Pull(testbed.BusyboxImage)
	before := time.Now().UnixNano()
	// kubelet names the image by its ID.
	c := pod.Create(withConfig(&runtimeapi.ContainerConfig{Image: &runtimeapi.ImageSpec{Image: imageID}, Metadata: &runtimeapi.ContainerMetadata{Attempt: 2}}))
	start := func() error {
		_, err := n.Runtime.StartContainer(t.Context(), &runtimeapi.StartContainerRequest{ContainerId: c.ID})
		return err
	}

	created := c.Status()
	assert.Equal(t, runtimeapi.ContainerState_CONTAINER_CREATED, created.GetState())
	assertSameMessage(t, c.Config.GetMetadata(), created.GetMetadata())
	assert.Equal(t, c.Config.GetLabels(), created.GetLabels())
	assert.Equal(t, c.Config.GetAnnotations(), created.GetAnnotations())
	assert.Equal(t, c.LogPath(), created.GetLogPath())
	assert.Equal(t, imageID, created.GetImageId())
	assert.Equal(t, testbed.BusyboxImage, created.GetImage().GetImage())
	assert.Contains(t, created.GetImageRef(), testbed.RegistryHost+"/busybox@sha256:")
	assert.Zero(t, created.GetStartedAt())
	_, err := n.Runtime.ExecSync(t.Context(), &runtimeapi.ExecSyncRequest{ContainerId: c.ID, Cmd: []string{"true"}})
	assertRefusal(t, err, codes.FailedPrecondition, "not running")

	require.NoError(t, start())
	assert.Equal(t, runtimeapi.ContainerState_CONTAINER_RUNNING, c.Status().GetState())
	assert.Zero(t, c.Status().GetFinishedAt())
	assertRefusal(t, start(), codes.FailedPrecondition)

	c.Stop(0)
	exited := c.Status()
	assert.Equal(t, runtimeapi.ContainerState_CONTAINER_EXITED, exited.GetState())
	assert.EqualValues(t, 137, exited.GetExitCode())
	assert.IsIncreasing(t, []int64{before, exited.GetCreatedAt(), exited.GetStartedAt(), exited.GetFinishedAt(), time.Now().UnixNano()})
	c.Stop(longGrace)
	assertRefusal(t, start(), codes.FailedPrecondition)
	assertSameMessage(t, exited, c.Status())

	c.Remove()
	c.Remove()
	c.Stop(0)
	assertRefusal(t, start(), codes.NotFound, c.ID)

	running, neverStarted := pod.Start(), pod.Create()
	pid := mainProcess(t, n, running)
	running.Remove()
	assert.NoDirExists(t, procPath(pid, ""))
	neverStarted.Stop(longGrace)
	neverStarted.Remove()
	assert.Subset(t, []string{pod.ID}, containersInDaemon(n, pod.Config))
}

func TestContainerExitCodes(t *testing.T) {
	pod := useInParallel(t).RunPod()
	for code, reason := range map[int32]string{0: "Completed", 1: "Error", 137: "Error", 255: "Error"} {
		exited := pod.Start(testbed.Shell(fmt.Sprint("exit ", code))).WaitExit()
		assert.Equal(t, code, exited.GetExitCode())
		assert.Equal(t, reason, exited.GetReason())
		assert.IsNonDecreasing(t, []int64{exited.GetCreatedAt(), exited.GetStartedAt(), exited.GetFinishedAt()})
	}

	c, err := pod.TryStart(testbed.Command("/no/such/program"))
	require.ErrorContains(t, err, "/no/such/program")
	require.NotNil(t, c)
	failed := c.Status()
	assert.Equal(t, runtimeapi.ContainerState_CONTAINER_EXITED, failed.GetState())
	assert.EqualValues(t, 128, failed.GetExitCode())
	assert.Equal(t, "StartError", failed.GetReason())
	assert.Contains(t, failed.GetMessage(), "/no/such/program")
}

func TestContainerGracePeriod(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	const stubborn = "trap 'echo asked' TERM; echo up; while :; do sleep 86400 & wait; done"

	c := pod.Start(testbed.Shell(stubborn))
	c.WaitOutput("up")
	began := time.Now()
	c.Stop(2)
	assert.GreaterOrEqual(t, time.Since(began), 2*time.Second)
	assert.EqualValues(t, 137, c.Status().GetExitCode())

	// A forced deletion overtakes a graceful one.
	c = pod.Start(testbed.Shell(stubborn))
	c.WaitOutput("up")
	graceful := make(chan error, 1)
	go func() {
		_, err := n.Runtime.StopContainer(t.Context(), &runtimeapi.StopContainerRequest{ContainerId: c.ID, Timeout: longGrace})
		graceful <- err
	}()
	c.WaitOutput("asked")
	assert.Equal(t, runtimeapi.ContainerState_CONTAINER_RUNNING, c.Status().GetState())
	c.Stop(0)
	assert.NoError(t, <-graceful)
}

func TestContainerStopSignals(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	named := n.Registry.Push("stop-signal:name", testbed.ImageSpec{Config: testbed.ImageConfig{StopSignal: "SIGUSR1"}}).Ref
	numbered := n.Registry.Push("stop-signal:number", testbed.ImageSpec{Config: testbed.ImageConfig{StopSignal: "12"}}).Ref
	const exitWithTheSignal = `for s in 1 10 12 15 37; do trap "exit $s" $s; done; echo up; sleep 86400 & wait`
	for _, test := range []struct {
		image           string
		asked, reported runtimeapi.Signal
		number          int32
	}{
		{testbed.BusyboxImage, runtimeapi.Signal_SIGNAL_RUNTIME_DEFAULT, runtimeapi.Signal_SIGNAL_SIGTERM, 15},
		{named, runtimeapi.Signal_SIGNAL_RUNTIME_DEFAULT, runtimeapi.Signal_SIGNAL_SIGUSR1, 10},
		{numbered, runtimeapi.Signal_SIGNAL_RUNTIME_DEFAULT, runtimeapi.Signal_SIGNAL_SIGUSR2, 12},
		{named, runtimeapi.Signal_SIGNAL_SIGHUP, runtimeapi.Signal_SIGNAL_SIGHUP, 1},
		{named, runtimeapi.Signal_SIGNAL_SIGRTMINPLUS3, runtimeapi.Signal_SIGNAL_SIGRTMINPLUS3, 37},
	} {
		c := pod.Start(testbed.Image(test.image), testbed.Shell(exitWithTheSignal), withConfig(&runtimeapi.ContainerConfig{StopSignal: test.asked}))
		assert.Equal(t, test.reported, c.Status().GetStopSignal())
		c.WaitOutput("up")
		c.Stop(longGrace)
		assert.Equal(t, test.number, c.Status().GetExitCode(), "%+v", test)
	}
}

func TestContainerCommandIsMergedWithTheImages(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	image := testbed.Image(n.Registry.Push("merged:command", testbed.ImageSpec{
		Config: testbed.ImageConfig{Entrypoint: []string{"printf", "entrypoint[%s]"}, Cmd: []string{"cmd"}},
	}).Ref)
	for want, fields := range map[string]*runtimeapi.ContainerConfig{
		"entrypoint[cmd]": {},
		"entrypoint[a b]entrypoint[]entrypoint[$HOME]": {Args: []string{"a b", "", "$HOME"}},
		"command[]":    {Command: []string{"printf", "command[%s]"}},
		"command[arg]": {Command: []string{"printf", "command[%s]"}, Args: []string{"arg"}},
	} {
		assert.Equal(t, testbed.Result{Stdout: want}, pod.RunToExit(image, testbed.Command(), withConfig(fields)))
	}
}

func TestContainerEnvironmentAndDirectoryAreMergedWithTheImages(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	image := testbed.Image(n.Registry.Push("merged:environment", testbed.ImageSpec{
		Files:  map[string]testbed.File{"/srv": {Dir: true}},
		Config: testbed.ImageConfig{Env: []string{"PATH=/bin", "KEPT=image", "REPLACED=image", "EMPTIED=image"}, WorkingDir: "/srv"},
	}).Ref)
	assert.Equal(t, "/srv\n", pod.RunToExit(image, testbed.Command("pwd")).Stdout)

	const text = "a=b $KEPT \"c\"\nü"
	c := pod.Start(image, withConfig(&runtimeapi.ContainerConfig{WorkingDir: "/made on/demand", Envs: []*runtimeapi.KeyValue{
		{Key: "REPLACED", Value: []byte("first")}, {Key: "REPLACED", Value: []byte("last")}, {Key: "EMPTIED"}, {Key: "odd.name-1", Value: []byte(text)},
	}}))
	assert.Equal(t, "/made on/demand\n/made on/demand\n", c.Sh("pwd; readlink /proc/1/cwd"))
	for _, process := range []string{"1", "self"} {
		assert.ElementsMatch(t,
			[]string{"PATH=/bin", "KEPT=image", "REPLACED=last", "EMPTIED=", "odd.name-1=" + text, "HOSTNAME=" + pod.Config.GetHostname(), "HOME=/root"},
			strings.Split(strings.TrimSuffix(c.Exec("cat", "/proc/"+process+"/environ").Stdout, "\x00"), "\x00"), process)
	}
}

func TestContainerKilledForMemoryAtOnceIsAlwaysOOMKilled(t *testing.T) {
	t.Parallel()
	const pods, each = 4, 25
	limited := withResources(&runtimeapi.LinuxContainerResources{MemoryLimitInBytes: 15 << 20})
	for i := range pods {
		t.Run(fmt.Sprint("pod", i), func(t *testing.T) {
			pod := useInParallel(t).RunPod()
			for round := range each {
				c := pod.Start(limited, testbed.Command("dd", "if=/dev/zero", "of=/dev/null", "bs=32M"))
				first := c.WaitExit()
				assert.Equal(t, "137 OOMKilled", fmt.Sprint(first.GetExitCode(), " ", first.GetReason()), "round %d", round)
				c.Remove()
			}
			// The pod's cgroup has now seen many kills for memory, and none was this container's.
			killed := pod.Start(limited)
			killed.Stop(0)
			assert.Equal(t, "137 Error", fmt.Sprint(killed.Status().GetExitCode(), " ", killed.Status().GetReason()))
		})
	}
}
