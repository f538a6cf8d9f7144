package gvisor

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/client-go/tools/remotecommand"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func use(t *testing.T) *testbed.Node {
	t.Helper()
	testbed.OnlyOn(t, testbed.Containerd, "docker_test.go has what works on Docker")
	return testbed.Use(t)
}

func withStdin(once, tty bool) testbed.ContainerOption {
	return func(config *runtimeapi.ContainerConfig) { config.Stdin, config.StdinOnce, config.Tty = true, once, tty }
}

func TestContainersRunInOneSandbox(t *testing.T) {
	n := use(t)
	pod := runPod(t, n, testbed.PodPID(runtimeapi.NamespaceMode_POD))
	first := pod.Start(testbed.Shell("echo shared >/dev/shm/note; echo ready; exec sleep 4321"))
	first.WaitOutput("ready")
	assert.Contains(t, first.Sh("dmesg"), "gVisor")
	assert.Equal(t, pod.Config.GetHostname()+"\n", first.Sh("hostname"))
	assert.Contains(t, first.Sh("ip addr"), pod.IP())
	assert.Contains(t, first.Sh("cat /etc/resolv.conf"), "nameserver 127.0.0.1")
	second := pod.RunToExit(testbed.Shell("cat /dev/shm/note; ps"))
	assert.Contains(t, second.Stdout, "shared\n")
	assert.Contains(t, second.Stdout, "sleep 4321")
}

func TestLogsAndExitCodes(t *testing.T) {
	pod := runPod(t, use(t))
	for code := range 5 {
		result := pod.RunToExit(testbed.Shell(fmt.Sprint("seq 30000; echo problem >&2; exit ", code)))
		assert.Equal(t, code, result.ExitCode)
		assert.Equal(t, 30000, strings.Count(result.Stdout, "\n"))
		assert.Equal(t, "problem\n", result.Stderr)
	}
	missing, err := pod.TryStart(testbed.Command("no-such-program"))
	require.ErrorContains(t, err, "no-such-program")
	if missing != nil {
		assert.Equal(t, "StartError", missing.Status().GetReason())
	}
}

func TestExec(t *testing.T) {
	n := use(t)
	c := runPod(t, n).Start()
	assert.Equal(t, testbed.Result{Stdout: "out\n", Stderr: "err\n", ExitCode: 3}, c.Exec("sh", "-c", "echo out; echo err >&2; exit 3"))
	assert.Equal(t, 127, c.Exec("no-such-program").ExitCode)
	assert.Equal(t, 127, c.Exec("/no/such/program").ExitCode)

	var out bytes.Buffer
	code, err := c.StreamExec(t.Context(), testbed.SPDY, remotecommand.StreamOptions{Stdin: strings.NewReader("input"), Stdout: &out}, "cat")
	require.NoError(t, err)
	assert.Equal(t, testbed.Result{Stdout: "input"}, testbed.Result{Stdout: out.String(), ExitCode: code})
	out.Reset()
	code, err = c.StreamExec(t.Context(), testbed.WebSocket, remotecommand.StreamOptions{Stdin: strings.NewReader("test -t 0 && exit 7\n"), Stdout: &out, Tty: true}, "sh")
	require.NoError(t, err)
	assert.Equal(t, 7, code, out.String())

	_, err = n.Runtime.ExecSync(t.Context(), &runtimeapi.ExecSyncRequest{ContainerId: c.ID, Cmd: []string{"sleep", "4321"}, Timeout: 2})
	assert.Equal(t, codes.DeadlineExceeded, status.Code(err))
	testbed.Eventually(t, "the late command to be killed", func() error {
		if processes := c.Sh("ps"); strings.Contains(processes, "4321") {
			return errors.New(processes)
		}
		return nil
	})
}

func TestAttach(t *testing.T) {
	pod := runPod(t, use(t))
	attach := func(c *testbed.Container, input string) string {
		var out bytes.Buffer
		require.NoError(t, c.Attach(t.Context(), testbed.SPDY, remotecommand.StreamOptions{Stdin: strings.NewReader(input), Stdout: &out, Tty: c.Config.GetTty()}))
		return out.String()
	}
	once := pod.Start(testbed.Command("cat"), withStdin(true, false))
	assert.Equal(t, "only\n", attach(once, "only\n"))
	assert.Zero(t, once.WaitExit().GetExitCode())

	again := pod.Start(testbed.Command("cat"), withStdin(false, false))
	attach(again, "first\n")
	attach(again, "second\n")
	again.WaitOutput("first\nsecond\n")

	terminal := pod.Start(testbed.Command("sh"), withStdin(false, true))
	attach(terminal, "test -t 0 && echo $((6*7)); exit 5\n")
	assert.EqualValues(t, 5, terminal.WaitExit().GetExitCode())
	terminal.WaitOutput("42")
}

func TestStopAndRemoval(t *testing.T) {
	n := use(t)
	pod := runPod(t, n)
	polite := pod.Start(testbed.Shell("trap 'echo bye; exit 9' TERM; echo ready; while sleep 0.1; do :; done"))
	stubborn := pod.Start(testbed.Shell("trap '' TERM; echo ready; sleep 4321"))
	left := pod.Start()
	polite.WaitOutput("ready")
	stubborn.WaitOutput("ready")
	polite.Stop(120)
	assert.EqualValues(t, 9, polite.Status().GetExitCode())
	polite.WaitOutput("bye")
	stubborn.Stop(1)
	assert.EqualValues(t, 137, stubborn.Status().GetExitCode())
	pod.Stop()
	assert.EqualValues(t, 137, left.Status().GetExitCode())
	pod.Remove()
	assert.NotContains(t, n.Ctr("containers", "list"), pod.ID)
	testbed.Eventually(t, "gVisor's processes to end", func() error {
		if found := n.Run("pgrep", "-af", "^[^ ]*runsc").Stdout; found != "" {
			return errors.New(found)
		}
		return nil
	})
}

func TestStats(t *testing.T) {
	n := use(t)
	pod := runPod(t, n)
	const held = 32 << 20
	c := pod.Start(testbed.Shell(fmt.Sprintf("dd if=/dev/zero bs=%d count=1 | sleep 4321 & while :; do :; done", held)))
	testbed.Eventually(t, "the container's figures", func() error {
		reply, err := n.Runtime.ContainerStats(t.Context(), &runtimeapi.ContainerStatsRequest{ContainerId: c.ID})
		if stats := reply.GetStats(); stats.GetCpu().GetUsageNanoCores().GetValue() == 0 || stats.GetMemory().GetWorkingSetBytes().GetValue() < held {
			return fmt.Errorf("got %v and %w", stats, err)
		}
		return nil
	})
	reply, err := n.Runtime.PodSandboxStats(t.Context(), &runtimeapi.PodSandboxStatsRequest{PodSandboxId: pod.ID})
	require.NoError(t, err)
	assert.Greater(t, reply.GetStats().GetLinux().GetMemory().GetUsageBytes().GetValue(), uint64(held))
	assert.Equal(t, "eth0", reply.GetStats().GetLinux().GetNetwork().GetDefaultInterface().GetName())

	_, err = n.Runtime.UpdateContainerResources(t.Context(), &runtimeapi.UpdateContainerResourcesRequest{ContainerId: c.ID, Linux: &runtimeapi.LinuxContainerResources{CpuShares: 512}})
	assert.ErrorContains(t, err, "not implemented", "this gVisor cannot resize a container")
}

func TestPortForward(t *testing.T) {
	pod := runPod(t, use(t))
	pod.Start(testbed.Image(testbed.NginxImage), testbed.Command())
	for _, protocol := range testbed.Protocols {
		awaitHello(t, pod, protocol)
	}
	_, err := get(pod, testbed.SPDY, 81)
	assert.ErrorContains(t, err, "must listen on the pod's address")
}

// gated returns a container that runs a script once its gate is opened, and a wait for that script's end.
func gated(t *testing.T, pod *testbed.Pod, script, after string) (c *testbed.Container, openAndWait func()) {
	t.Helper()
	dir := t.TempDir()
	c = pod.Start(testbed.Mount(dir, "/gate"), testbed.Shell("until test -e /gate/open; do sleep 0.1; done; "+script+"; touch /gate/done; "+after))
	return c, func() {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "open"), nil, 0o600))
		testbed.Eventually(t, "the script to end", func() error {
			_, err := os.Stat(filepath.Join(dir, "done"))
			return err
		})
	}
}

func TestPodOutlivesTheServer(t *testing.T) {
	n := use(t)
	pod := runPod(t, n)
	pod.Start(testbed.Image(testbed.NginxImage), testbed.Command())
	writer, write := gated(t, pod, "seq 100000", "sleep 4321")
	quitter, quit := gated(t, pod, "true", "exit 4")
	n.Server.Kill()
	write()
	quit()
	n.Server.Start()

	assert.Equal(t, runtimeapi.PodSandboxState_SANDBOX_READY, pod.Status().GetState())
	assert.EqualValues(t, 4, quitter.WaitExit().GetExitCode())
	writer.WaitOutput("\n100000\n")
	stdout, _ := writer.Output()
	assert.Equal(t, n.MustRun("seq", "100000")+"\n", stdout)
	assert.Equal(t, "alive\n", writer.Sh("echo alive"))
	awaitHello(t, pod, testbed.SPDY)
}

// The pod is idle, because this gVisor's shim panics if containerd is away when it has an event to publish
// (forward in pkg/shim/v1/runsc/service.go).
func TestIdlePodOutlivesContainerd(t *testing.T) {
	n := use(t)
	pod := runPod(t, n)
	c := pod.Start(testbed.Shell("sleep 3; echo idle; exec sleep 4321"))
	c.WaitOutput("idle")
	n.Containerd.Restart()
	assert.Equal(t, "alive\n", c.Sh("echo alive"))
	assert.Equal(t, runtimeapi.PodSandboxState_SANDBOX_READY, pod.Status().GetState())
}

func TestPodThatRunsOutOfMemory(t *testing.T) {
	n := use(t)
	pod := runPod(t, n)
	c, allocate := gated(t, pod, "true", "dd if=/dev/zero of=/dev/null bs=512M count=1; sleep 4321")
	// The limit that counts is on the pod's cgroup, which kubelet owns.
	limit := filepath.Join("/sys/fs/cgroup/memory", pod.Config.GetLinux().GetCgroupParent(), "memory.limit_in_bytes")
	if testbed.CgroupV2() {
		limit = filepath.Join("/sys/fs/cgroup", pod.Config.GetLinux().GetCgroupParent(), "memory.max")
	}
	require.NoError(t, os.WriteFile(limit, []byte("128M"), 0o600))
	allocate()
	assert.Equal(t, "OOMKilled", c.WaitExit().GetReason())
	testbed.Eventually(t, "the pod to break", func() error {
		if state := pod.Status().GetState(); state != runtimeapi.PodSandboxState_SANDBOX_NOTREADY {
			return fmt.Errorf("it is %v", state)
		}
		return nil
	})
}
