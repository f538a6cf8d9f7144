package upgrade

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"k8s.io/client-go/tools/remotecommand"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

func TestPodsGoOn(t *testing.T) {
	for name, end := range map[string]func(*testbed.Server){
		"the release is stopped": (*testbed.Server).Stop,
		"the release is killed":  (*testbed.Server).Kill,
	} {
		t.Run(name, func(t *testing.T) {
			n := testbed.Use(t)
			installRelease(t, n)
			audit := inventory.Audit(t, n)
			w := startWorkload(t, n)
			before, quitter := w.describe(), pidOf(t, n, w.exitsBetween)
			journal := filepath.Join(n.Server.Root, "docker-creates")
			if testbed.IsDocker() {
				require.DirExists(t, journal)
			}

			end(n.Server)
			w.cues.signal("between")
			for _, c := range w.counters {
				c.awaitMore()
			}
			testbed.Eventually(t, "a container to exit while no server runs", func() error {
				if _, alive := inventory.ReadProcess(quitter); alive {
					return errors.New("it still runs")
				}
				return nil
			})
			n.Server.Replace(current)

			assert.Equal(t, before, w.describe())
			assert.NoDirExists(t, journal, "only the release had a use for it")
			n.WaitPause(w.plain)
			w.checkLogsGoOn()
			w.checkNamesAreTaken()
			w.checkStreams()
			w.checkStats()
			w.checkUpdate()
			w.checkStarts()
			w.checkExits()
			w.checkStopAndRemoval()
			audit()
		})
	}
}

// installRelease leaves the release running, on directories that no other server has written to.
func installRelease(t *testing.T, n *testbed.Node) {
	n.Server.Stop()
	require.NoError(t, errors.Join(os.RemoveAll(n.Server.Root), os.RemoveAll(filepath.Dir(n.Socket))))
	n.Server.Replace(release)
	n.Pull(testbed.BusyboxImage)
	n.Pull(testbed.PauseImage)
}

// workload is pods and containers in every state, as the release made them.
type workload struct {
	t    *testing.T
	n    *testbed.Node
	cues cues

	plain, sharedPID, onHost, stopped *testbed.Pod

	counters                           []counter
	web, listener, resized             *testbed.Container
	unstarted, exited, oomKilled       *testbed.Container
	exitsBetween, exitsAfter, oomAfter *testbed.Container
}

func startWorkload(t *testing.T, n *testbed.Node) *workload {
	w := &workload{t: t, n: n, cues: cues{t, t.TempDir()}}
	w.plain = n.RunPod(func(config *runtimeapi.PodSandboxConfig) {
		config.PortMappings = []*runtimeapi.PortMapping{{ContainerPort: 80, HostPort: 8080}}
	})
	w.sharedPID = n.RunPod(testbed.PodPID(runtimeapi.NamespaceMode_POD))
	w.onHost, w.stopped = n.RunPod(testbed.HostNetwork), n.RunPod()

	w.counters = []counter{
		w.cues.startCounter(w.plain, "plain"),
		w.cues.startCounter(w.plain, "terminal", func(config *runtimeapi.ContainerConfig) { config.Tty = true }),
		w.cues.startCounter(w.sharedPID, "shared"),
		w.cues.startCounter(w.onHost, "host"),
	}
	w.web = w.plain.Start(testbed.Shell("mkdir /srv; echo hello >/srv/index.html; httpd -h /srv; echo up; exec sleep 86400"))
	w.listener = w.plain.Start(testbed.Shell(`read word; echo "heard $word"`), func(config *runtimeapi.ContainerConfig) { config.Stdin = true })
	w.resized = w.plain.Start(limited(48<<20), testbed.Shell("dd if=/dev/zero of=/file bs=1M count=2; echo up; exec sleep 86400"))
	w.resize(64 << 20)

	// For mount options on Docker the server stages a mount of its own, which the start needs.
	require.NoError(t, os.WriteFile(filepath.Join(w.cues.dir, "input"), []byte("once\n"), 0o644))
	w.unstarted = w.sharedPID.Create(testbed.Shell("cat /data/input /proc/1/comm; exit 4"), func(config *runtimeapi.ContainerConfig) {
		config.Mounts = []*runtimeapi.Mount{{HostPath: w.cues.dir, ContainerPath: "/data", MountOptions: []string{"noexec"}}}
	})
	w.exited = w.plain.Start(testbed.Shell("echo done; exit 5"))
	w.oomKilled = w.plain.Start(limited(32<<20), testbed.Shell(exhaustMemory))
	w.exitsBetween = w.plain.Start(w.cues.script("echo first; await between; echo last; exit 6"))
	w.exitsAfter = w.sharedPID.Start(w.cues.script("echo first; await after; echo last; exit 7"))
	w.oomAfter = w.plain.Start(limited(32<<20), w.cues.script("await after; "+exhaustMemory))
	w.stopped.Start()
	w.stopped.Stop()

	w.exited.WaitExit()
	require.Equal(t, "OOMKilled", w.oomKilled.WaitExit().GetReason())
	w.web.WaitOutput("up")
	w.resized.WaitOutput("up")
	for _, c := range w.counters {
		c.awaitLogged()
	}
	return w
}

// describe returns, by ID, all that the upgrade must leave as it is: the lists, each status with its
// addresses, times and exit code, and each process.
func (w *workload) describe() map[string]string {
	t, runtime, ctx := w.t, w.n.Runtime, w.t.Context()
	described := map[string]string{"host ports": strings.Join(inventory.HostPortRules(w.n), "\n"), "addresses": strings.Join(inventory.Leases(), "\n")}
	process := func(info map[string]string) string {
		pid := pidIn(t, info)
		_, alive := inventory.ReadProcess(pid)
		return fmt.Sprintf("process %d, alive: %t", pid, alive)
	}
	pods, err := runtime.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{})
	require.NoError(t, err)
	require.Len(t, pods.GetItems(), 4)
	for _, pod := range pods.GetItems() {
		reply, err := runtime.PodSandboxStatus(ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: pod.GetId(), Verbose: true})
		require.NoError(t, err)
		described[pod.GetId()] = prototext.Format(pod) + prototext.Format(reply.GetStatus())
		// On containerd the release gave the other pods no pause container, and they are to get one.
		if testbed.IsDocker() || reply.GetStatus().GetLinux().GetNamespaces().GetOptions().GetPid() == runtimeapi.NamespaceMode_POD {
			described[pod.GetId()] += process(reply.GetInfo())
		}
	}
	containers, err := runtime.ListContainers(ctx, &runtimeapi.ListContainersRequest{})
	require.NoError(t, err)
	for _, c := range containers.GetContainers() {
		reply, err := runtime.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: c.GetId(), Verbose: true})
		require.NoError(t, err)
		if c.GetId() != w.exitsBetween.ID {
			described[c.GetId()] = prototext.Format(c) + prototext.Format(reply.GetStatus()) + process(reply.GetInfo())
		}
	}
	require.Contains(t, described[w.web.ID], "alive: true")
	return described
}

func (w *workload) checkLogsGoOn() {
	for _, c := range w.counters {
		c.awaitLogged()
		// kubelet rotates a log in this way.
		require.NoError(w.t, os.Rename(c.LogPath(), c.LogPath()+".1"))
		_, err := w.n.Runtime.ReopenContainerLog(w.t.Context(), &runtimeapi.ReopenContainerLogRequest{ContainerId: c.ID})
		require.NoError(w.t, err)
		c.WaitOutput("\n")
	}
}

func (w *workload) checkNamesAreTaken() {
	_, err := w.n.TryRunPod(w.plain.Config, "")
	assert.Equal(w.t, codes.AlreadyExists, status.Code(err), "%v", err)
	_, err = w.plain.TryCreate(w.web.Config)
	assert.Equal(w.t, codes.AlreadyExists, status.Code(err), "%v", err)
}

func (w *workload) checkStreams() {
	t := w.t
	for _, c := range w.counters {
		assert.Equal(t, testbed.Result{Stdout: "here\n", ExitCode: 9}, c.Exec("sh", "-c", "echo here; exit 9"))
	}
	var output strings.Builder
	code, err := w.web.StreamExec(t.Context(), testbed.SPDY, remotecommand.StreamOptions{Stdout: &output}, "cat", "/srv/index.html")
	require.NoError(t, err)
	assert.Zero(t, code)
	assert.Equal(t, "hello\n", output.String())

	output.Reset()
	stdin, typed := io.Pipe()
	defer typed.Close()
	go func() { _, _ = io.WriteString(typed, "this\n") }()
	require.NoError(t, w.listener.Attach(t.Context(), testbed.SPDY, remotecommand.StreamOptions{Stdin: stdin, Stdout: &output}))
	assert.Equal(t, "heard this\n", output.String())

	forward := w.plain.PortForward(testbed.SPDY, 80)
	_, err = io.WriteString(forward, "GET / HTTP/1.0\r\n\r\n")
	require.NoError(t, err)
	page, err := io.ReadAll(forward)
	require.NoError(t, err)
	assert.Contains(t, string(page), "hello")
	assert.Equal(t, "hello", w.n.MustRun("busybox", "wget", "-qO-", "http://"+w.plain.IP()), "the pod answers at its address")
}

func (w *workload) checkStats() {
	t := w.t
	testbed.Eventually(t, "the container's stats", func() error {
		reply, err := w.n.Runtime.ContainerStats(t.Context(), &runtimeapi.ContainerStatsRequest{ContainerId: w.resized.ID})
		require.NoError(t, err)
		stats := reply.GetStats()
		require.Positive(t, stats.GetCpu().GetUsageCoreNanoSeconds().GetValue())
		require.Positive(t, stats.GetMemory().GetWorkingSetBytes().GetValue())
		if used := stats.GetWritableLayer().GetUsedBytes().GetValue(); used < 2<<20 {
			return fmt.Errorf("its layer has %d bytes", used)
		}
		return nil
	})
	reply, err := w.n.Runtime.PodSandboxStats(t.Context(), &runtimeapi.PodSandboxStatsRequest{PodSandboxId: w.plain.ID})
	require.NoError(t, err)
	pod := reply.GetStats().GetLinux()
	assert.Positive(t, pod.GetMemory().GetWorkingSetBytes().GetValue())
	assert.Positive(t, pod.GetNetwork().GetDefaultInterface().GetRxBytes().GetValue())
}

func (w *workload) resize(memory int64) {
	_, err := w.n.Runtime.UpdateContainerResources(w.t.Context(), &runtimeapi.UpdateContainerResourcesRequest{
		ContainerId: w.resized.ID,
		Linux:       &runtimeapi.LinuxContainerResources{MemoryLimitInBytes: memory, MemorySwapLimitInBytes: memory},
	})
	require.NoError(w.t, err)
}

func (w *workload) checkUpdate() {
	assertLimit := func(want int64) {
		w.t.Helper()
		assert.Equal(w.t, want, w.resized.Status().GetResources().GetLinux().GetMemoryLimitInBytes())
		assert.Equal(w.t, fmt.Sprintln(want), w.resized.Sh("cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null; true"))
	}
	assertLimit(64 << 20)
	w.resize(96 << 20)
	assertLimit(96 << 20)
}

func (w *workload) checkStarts() {
	w.unstarted.Start()
	w.assertEnded(w.unstarted, 4, "Error", "once\npause\n")

	const namespaces = "for kind in net ipc pid; do readlink /proc/self/ns/$kind; done"
	assert.Equal(w.t, w.exitsAfter.Sh(namespaces), w.sharedPID.RunToExit(testbed.Shell(namespaces)).Stdout, "a new container joins the old pod")
	assert.Equal(w.t, "hello\n", w.plain.RunToExit(testbed.Command("wget", "-qO-", "http://127.0.0.1")).Stdout)

	pod := w.n.RunPod()
	assert.NotContains(w.t, []string{w.plain.IP(), w.sharedPID.IP(), ""}, pod.IP())
	pod.Remove()
}

func (w *workload) assertEnded(c *testbed.Container, code int32, reason, stdout string) {
	w.t.Helper()
	end := c.WaitExit()
	logged, _ := c.Output()
	assert.Equal(w.t, code, end.GetExitCode())
	assert.Equal(w.t, reason, end.GetReason())
	assert.Equal(w.t, stdout, logged)
}

func (w *workload) checkExits() {
	w.assertEnded(w.exited, 5, "Error", "done\n")
	w.assertEnded(w.oomKilled, 137, "OOMKilled", "")
	w.assertEnded(w.exitsBetween, 6, "Error", "first\nlast\n")
	w.cues.signal("after")
	w.assertEnded(w.exitsAfter, 7, "Error", "first\nlast\n")
	w.assertEnded(w.oomAfter, 137, "OOMKilled", "")
}

func (w *workload) checkStopAndRemoval() {
	for _, c := range w.counters {
		c.Stop(int64(testbed.Patience.Seconds()))
		assert.EqualValues(w.t, 3, c.Status().GetExitCode())
		assert.Equal(w.t, c.printed(), c.logged(), c.tally)
		c.Remove()
	}
	for _, pod := range []*testbed.Pod{w.plain, w.sharedPID, w.onHost, w.stopped} {
		pod.Stop()
		assert.Equal(w.t, runtimeapi.PodSandboxState_SANDBOX_NOTREADY, pod.Status().GetState())
		pod.Remove()
	}
}
