package bench

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

const (
	// idleScript ends on SIGTERM, as a well-behaved workload does.
	idleScript   = `trap "exit 0" TERM; sleep 86400 & wait`
	graceSeconds = 30
)

// driver sends what kubelet sends. Requests are prepared before the clock starts.
type driver struct {
	b       *testing.B
	node    *testbed.Node
	client  *testbed.Client
	runtime runtimeapi.RuntimeServiceClient
	imageID string
	// latePause is set for a server that gives a pod its pause container after the pod has started.
	latePause bool
}

type workload struct {
	pod         *testbed.Pod
	container   *runtimeapi.ContainerConfig
	containerID string
}

// newDriver runs one pod of each kind first, so that no figure includes a pull or a first use.
func newDriver(b *testing.B, n *testbed.Node, client *testbed.Client) *driver {
	d := &driver{b: b, node: n, client: client, runtime: client.Runtime, imageID: client.Pull(testbed.BusyboxImage)}
	client.Pull(testbed.PauseImage)
	for _, mode := range []runtimeapi.NamespaceMode{runtimeapi.NamespaceMode_CONTAINER, runtimeapi.NamespaceMode_POD} {
		w := d.prepare(idleScript, mode)
		require.NoError(b, d.start(w))
		require.NoError(b, d.tearDown(w, 0))
	}
	return d
}

func (d *driver) prepare(script string, pid runtimeapi.NamespaceMode) *workload {
	w := &workload{pod: d.client.PlanPod(testbed.PodPID(pid))}
	w.container = w.pod.ContainerConfig(testbed.Shell(script))
	w.container.Image.Image = d.imageID
	return w
}

func (d *driver) start(w *workload) error {
	pod, err := d.runtime.RunPodSandbox(d.b.Context(), &runtimeapi.RunPodSandboxRequest{Config: w.pod.Config})
	if err != nil {
		return err
	}
	w.pod.ID = pod.GetPodSandboxId()
	w.containerID, err = d.startContainer(w, w.container)
	return err
}

// awaitPauses comes before whatever is measured of running pods, which must be as they are in production.
func (d *driver) awaitPauses(workloads ...*workload) {
	if d.latePause {
		for _, w := range workloads {
			d.node.WaitPause(w.pod)
		}
	}
}

func (d *driver) startContainer(w *workload, config *runtimeapi.ContainerConfig) (string, error) {
	created, err := d.runtime.CreateContainer(d.b.Context(), &runtimeapi.CreateContainerRequest{PodSandboxId: w.pod.ID, Config: config, SandboxConfig: w.pod.Config})
	if err != nil {
		return "", err
	}
	_, err = d.runtime.StartContainer(d.b.Context(), &runtimeapi.StartContainerRequest{ContainerId: created.GetContainerId()})
	return created.GetContainerId(), err
}

func (d *driver) tearDown(w *workload, grace int64) error {
	ctx := d.b.Context()
	_, stopContainer := d.runtime.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: w.containerID, Timeout: grace})
	_, stopPod := d.runtime.StopPodSandbox(ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: w.pod.ID})
	_, removeContainer := d.runtime.RemoveContainer(ctx, &runtimeapi.RemoveContainerRequest{ContainerId: w.containerID})
	_, removePod := d.runtime.RemovePodSandbox(ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: w.pod.ID})
	return errors.Join(stopContainer, stopPod, removeContainer, removePod)
}

func (d *driver) exec(w *workload, command ...string) error {
	result, err := d.runtime.ExecSync(d.b.Context(), &runtimeapi.ExecSyncRequest{ContainerId: w.containerID, Cmd: command, Timeout: 60})
	if err == nil && result.GetExitCode() != 0 {
		return errors.New("the command failed: " + string(result.GetStderr()))
	}
	return err
}

// lists is one relist of kubelet's PLEG. It returns how many containers there are.
func (d *driver) lists() (int, error) {
	if _, err := d.runtime.ListPodSandbox(d.b.Context(), &runtimeapi.ListPodSandboxRequest{}); err != nil {
		return 0, err
	}
	listed, err := d.runtime.ListContainers(d.b.Context(), &runtimeapi.ListContainersRequest{})
	return len(listed.GetContainers()), err
}

// stats returns how many containers have a CPU figure.
func (d *driver) stats() (int, error) {
	listed, err := d.runtime.ListContainerStats(d.b.Context(), &runtimeapi.ListContainerStatsRequest{})
	measured := 0
	for _, stats := range listed.GetStats() {
		if stats.GetCpu().GetUsageCoreNanoSeconds().GetValue() > 0 {
			measured++
		}
	}
	return measured, err
}

// timed returns how many milliseconds a call that must succeed took.
func (d *driver) timed(call func() error) float64 {
	began := time.Now()
	err := call()
	took := time.Since(began)
	require.NoError(d.b, err)
	return took.Seconds() * 1000
}

// timedCount is timed for a call that must also see every container.
func (d *driver) timedCount(want int, call func() (int, error)) float64 {
	var got int
	took := d.timed(func() (err error) {
		got, err = call()
		return err
	})
	require.Equal(d.b, want, got)
	return took
}
