package shims

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/tools/remotecommand"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/host/nsthread"
	"github.com/criserver/criserver/test/shims/recorder"
	"github.com/criserver/criserver/test/testbed"
)

func asksFor(behaviour string) testbed.ContainerOption {
	return func(config *runtimeapi.ContainerConfig) {
		config.Envs = append(config.Envs, &runtimeapi.KeyValue{Key: behaviour, Value: []byte("1")})
	}
}

func TestSandboxedPod(t *testing.T) {
	n := use(t, "--runtime-handlers="+handler+"="+recorder.Type+",gvisor=/usr/local/bin/runsc")
	_, err := n.TryRunPod(n.PodConfig(), "gvisor")
	require.ErrorContains(t, err, "type io.containerd.runsc.v1", "runsc under runc's shim is refused")
	for name, test := range map[string]func(*testing.T, *testbed.Node, *testbed.Pod){
		"output is complete at the exit":           outputIsComplete,
		"output waits while the server is down":    outputWaitsForTheServer,
		"an exit is kept while containerd is down": exitOutlastsContainerd,
		"stdin stays open between attaches":        stdinStaysOpen,
		"a command may end before it gets input":   commandEndsBeforeItsInput,
		"a missing command exits as in a shell":    missingCommand,
		"an exit code that comes late is awaited":  lateExitCode,
		"an OOM event gives the exit its reason":   oomEvent,
		"figures come from the shim":               figuresComeFromTheShim,
		"a port-forward goes to the pod's address": portForward,
	} {
		t.Run(name, func(t *testing.T) {
			n := testbed.Use(t)
			test(t, n, runPod(t, n.Client, n.PodConfig()))
		})
	}
}

func outputIsComplete(t *testing.T, n *testbed.Node, pod *testbed.Pod) {
	want := testbed.Result{Stdout: n.MustRun("seq", "50000") + "\n", Stderr: "problem\n", ExitCode: 3}
	assert.Equal(t, want, pod.RunToExit(testbed.Shell("seq 50000; echo problem >&2; exit 3")))
}

// onceBegun runs a script in dir, but only after beginAndAwait.
func onceBegun(dir, script string) testbed.ContainerOption {
	return testbed.Command("sh", "-c", `cd "$0"; until test -e begin; do sleep 0.1; done; `+script, dir)
}

func beginAndAwait(t *testing.T, dir, file string) {
	t.Helper()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "begin"), nil, 0o600))
	testbed.Eventually(t, file, func() error {
		_, err := os.Stat(file)
		return err
	})
}

func exitOutlastsContainerd(t *testing.T, n *testbed.Node, pod *testbed.Pod) {
	dir := t.TempDir()
	c := pod.Start(onceBegun(dir, "echo last words; exit 4"))
	n.Containerd.Stop()
	beginAndAwait(t, dir, filepath.Join(n.Server.Root, "containers", c.ID, "exit.json"))
	n.Containerd.Start()
	n.WaitReady()
	assert.EqualValues(t, 4, c.WaitExit().GetExitCode())
	stdout, _ := c.Output()
	assert.Equal(t, "last words\n", stdout)
}

// The output is nine times what a FIFO holds by default.
func outputWaitsForTheServer(t *testing.T, n *testbed.Node, pod *testbed.Pod) {
	dir := t.TempDir()
	c := pod.Start(onceBegun(dir, "seq 100000; touch done; sleep 86400"))
	n.Server.Kill()
	beginAndAwait(t, dir, filepath.Join(dir, "done"))
	n.Server.Start()
	c.Stop(0)
	stdout, _ := c.Output()
	assert.Equal(t, n.MustRun("seq", "100000")+"\n", stdout)
}

func stdinStaysOpen(t *testing.T, _ *testbed.Node, pod *testbed.Pod) {
	c := pod.Start(testbed.Command("cat"), withStdin(false))
	feed(t, c, "first\n")
	feed(t, c, "second\n")
	c.WaitOutput("first\nsecond\n")
}

func commandEndsBeforeItsInput(t *testing.T, _ *testbed.Node, pod *testbed.Pod) {
	c := pod.Start()
	for range 5 {
		code, err := c.StreamExec(t.Context(), testbed.SPDY, remotecommand.StreamOptions{Stdin: strings.NewReader("unread"), Stdout: &bytes.Buffer{}}, "false")
		require.NoError(t, err)
		assert.Equal(t, 1, code)
	}
}

func missingCommand(t *testing.T, _ *testbed.Node, pod *testbed.Pod) {
	result := pod.Start().Exec("no-such-program")
	assert.Equal(t, 127, result.ExitCode)
	assert.Contains(t, result.Stderr, "no-such-program")
}

func lateExitCode(t *testing.T, _ *testbed.Node, pod *testbed.Pod) {
	c := pod.Start(testbed.Shell("trap '' TERM; echo leaving; exit 3"), asksFor(recorder.LateExitCode))
	c.WaitOutput("leaving")
	c.Stop(600) // A stop asks for the task's state every second.
	assert.EqualValues(t, 3, c.Status().GetExitCode())
}

func oomEvent(t *testing.T, _ *testbed.Node, pod *testbed.Pod) {
	c := pod.Start(testbed.Shell("read line; kill -KILL $$"), withStdin(true), asksFor(recorder.OOMEvent))
	feed(t, c, "\n")
	exited := c.WaitExit()
	assert.Equal(t, "OOMKilled", exited.GetReason())
	assert.EqualValues(t, 137, exited.GetExitCode())
}

var errNoFigures = errors.New("the answer has no figures")

func figuresComeFromTheShim(t *testing.T, n *testbed.Node, pod *testbed.Pod) {
	c := pod.Start(func(config *runtimeapi.ContainerConfig) { config.Linux.Resources.MemoryLimitInBytes = 64 << 20 })
	// On a busy node a shim may be too slow for one answer.
	var stats *runtimeapi.ContainerStats
	testbed.Eventually(t, "the container's stats", func() error {
		reply, err := n.Runtime.ContainerStats(t.Context(), &runtimeapi.ContainerStatsRequest{ContainerId: c.ID})
		if stats = reply.GetStats(); stats.GetCpu() == nil {
			return cmp.Or(err, errNoFigures)
		}
		return nil
	})
	memory := stats.GetMemory()
	assert.EqualValues(t, 1500_000, stats.GetCpu().GetUsageCoreNanoSeconds().GetValue())
	assert.Equal(t, []uint64{9 << 20, 7 << 20, 57 << 20, 5 << 20, 70, 3}, []uint64{
		memory.GetUsageBytes().GetValue(), memory.GetWorkingSetBytes().GetValue(), memory.GetAvailableBytes().GetValue(),
		memory.GetRssBytes().GetValue(), memory.GetPageFaults().GetValue(), memory.GetMajorPageFaults().GetValue(),
	})

	series := map[string]uint64{}
	testbed.Eventually(t, "the container's series", func() error {
		reply, err := n.Runtime.ListPodSandboxMetrics(t.Context(), &runtimeapi.ListPodSandboxMetricsRequest{})
		pods := reply.GetPodMetrics()
		if len(pods) != 1 || len(pods[0].GetContainerMetrics()) != 1 {
			return cmp.Or(err, errNoFigures)
		}
		for _, metric := range pods[0].GetContainerMetrics()[0].GetMetrics() {
			series[metric.GetName()] = metric.GetValue().GetValue()
		}
		return nil
	})
	assert.Subset(t, series, map[string]uint64{"container_memory_working_set_bytes": 7 << 20, "container_threads": 2})
}

// A sandbox's own network stack answers on the pod's address, and not on the namespace's loopback.
func portForward(t *testing.T, _ *testbed.Node, pod *testbed.Pod) {
	requests, err := recorder.Read(pod.ID)
	require.NoError(t, err)
	address := net.JoinHostPort(pod.IP(), "8080")
	var listener net.Listener
	require.NoError(t, nsthread.InNetwork(recorder.NetworkNamespace(requests[0].Spec), func() (err error) {
		listener, err = new(net.ListenConfig).Listen(t.Context(), "tcp", address)
		return err
	}))
	defer listener.Close()
	go func() {
		if conn, err := listener.Accept(); err == nil {
			_, _ = io.WriteString(conn, "hello")
			_ = conn.Close()
		}
	}()
	answer, err := io.ReadAll(pod.PortForward(testbed.SPDY, 8080))
	require.NoError(t, err)
	assert.Equal(t, "hello", string(answer))
	_, err = io.ReadAll(pod.PortForward(testbed.SPDY, 8081))
	assert.ErrorContains(t, err, "must listen on the pod's address")
}
