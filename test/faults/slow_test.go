package faults

import (
	"context"
	"errors"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"k8s.io/client-go/tools/remotecommand"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

// longSpell outlasts each of the short timers that a daemon or the server has.
const longSpell = 7 * time.Second

func TestCallsUnderWayOutlast(t *testing.T) {
	for name, disturb := range map[string]func(node, *interceptor, *testbed.Container){
		"a frozen daemon": func(n node, _ *interceptor, c *testbed.Container) {
			n.Daemon.Freeze()
			assert.Contains(n.t, n.waitNotReady().GetMessage(), "ping")
			n.requireUnavailable(c)
			n.Daemon.Thaw()
			n.WaitReady()
		},
		"a frozen server": func(n node, _ *interceptor, c *testbed.Container) {
			n.Server.Freeze()
			queued := inBackground(func() error { return errorOf(n.containerStatus(n.ctx(), c.ID)) })
			time.Sleep(longSpell)
			n.Server.Thaw()
			require.NoError(n.t, queued(), "the daemon is not to blame")
		},
		"a lost stream of events": func(_ node, steps *interceptor, _ *testbed.Container) { steps.cutEvents() },
	} {
		t.Run(name, func(t *testing.T) {
			n := use(t)
			steps, cues := n.intercept(), n.newCues()
			pod := n.RunPod()
			c := pod.Start(cues.script("exec sleep 86400"))
			stopping := pod.Start(cues.script(`trap "signal stop; await go; exit 3" TERM; signal printed; sleep 86400 & wait`))
			cues.awaitPrinted()
			image := n.Registry.Push("outlast:"+strings.ReplaceAll(name, " ", "-"), testbed.ImageSpec{Files: map[string]testbed.File{"/name": {Content: name}}})
			layer := image.Layer
			finishDownload := n.Registry.Stall(layer)
			arriving := n.PodConfig()
			plugin := steps.hold(before("bridge ADD", arriving.GetMetadata().GetUid()))
			command := func(cue string) []string {
				return []string{"sh", "-c", ": >/cues/" + cue + "; until [ -e /cues/go ]; do sleep 0.05; done; echo whole"}
			}

			var synced *runtimeapi.ExecSyncResponse
			var streamed strings.Builder
			results := map[string]func() error{
				"PullImage": inBackground(func() error {
					return errorOf(n.Images.PullImage(n.ctx(), &runtimeapi.PullImageRequest{Image: &runtimeapi.ImageSpec{Image: image.Ref}}))
				}),
				"RunPodSandbox": inBackground(func() error { return errorOf(n.runPod(n.ctx(), arriving)) }),
				"StopContainer": inBackground(func() error { return n.stopContainer(n.ctx(), stopping.ID, 600) }),
				"ExecSync": inBackground(func() (err error) {
					synced, err = n.Runtime.ExecSync(n.ctx(), &runtimeapi.ExecSyncRequest{ContainerId: c.ID, Cmd: command("sync")})
					return err
				}),
				"Exec": inBackground(func() error {
					return errorOf(c.StreamExec(n.ctx(), testbed.SPDY, remotecommand.StreamOptions{Stdout: &streamed}, command("stream")...))
				}),
			}
			plugin.waitCaught()
			n.waitUntil("each call to be under way", func() bool {
				return len(inventory.Glob(cues.dir+"/s*")) == 3 && n.Registry.ActiveDownloads(layer) > 0
			})

			disturb(n, steps, c)

			cues.signal("go")
			finishDownload()
			plugin.release()
			for call, result := range results {
				assert.NoError(t, result(), call)
			}
			assert.Equal(t, "whole\n", string(synced.GetStdout()))
			assert.Equal(t, "whole\n", streamed.String())
			assert.EqualValues(t, 3, stopping.WaitExit().GetExitCode())
		})
	}
}

// On containerd the pod has no pause container, so its shim would leave with the task that is deleted.
func TestSlowStartOutlastsTheExitOfItsOnlySibling(t *testing.T) {
	n := use(t)
	runtime, cues := n.newScriptedRuntime("--pause=minimal"), n.newCues()
	pod := runtime.runPod()
	sibling, slow := pod.Start(cues.script("await go; exit 7")), pod.Create(testbed.Command("echo", "up"))
	_, shim := n.taskAndShim(sibling)
	release, start := runtime.holdDuring("create", slow.ID, func() error { return n.startContainer(n.ctx(), slow.ID) })
	cues.signal("go")
	time.Sleep(longSpell)
	assert.Equal(t, !n.DockerAPIBefore(43), alive(shim), "only before Docker 24 has each container a shim of its own")
	release()
	require.NoError(t, start())
	assert.Zero(t, slow.WaitExit().GetExitCode())
	assert.Equal(t, "up\n", stdoutOf(slow))
	assert.EqualValues(t, 7, sibling.WaitExit().GetExitCode())
}

// When the first of a pod's creates fails, containerd shuts down the shim in which the second is being made.
func TestSlowStartOutlastsTheFailureOfItsOnlySibling(t *testing.T) {
	n := use(t)
	runtime := n.newScriptedRuntime()
	pod := runtime.runPod()
	failing, slow := pod.Create(testbed.Command("/no/such/program")), pod.Create(testbed.Command("echo", "up"))
	release, start := runtime.holdDuring("create", slow.ID, func() error { return n.startContainer(n.ctx(), slow.ID) })
	failed := inBackground(func() error { return n.startContainer(n.ctx(), failing.ID) })
	time.Sleep(longSpell)
	release()
	require.ErrorContains(t, failed(), "/no/such/program")
	require.NoError(t, start())
	assert.Zero(t, slow.WaitExit().GetExitCode())
	assert.Equal(t, "up\n", stdoutOf(slow))
}

func TestBurstOfStartsOnABusyNode(t *testing.T) {
	const pods, containersEach = 6, 10
	n := use(t)
	var containers []*testbed.Container
	for range pods {
		pod := n.RunPod()
		for range containersEach {
			containers = append(containers, pod.Create(testbed.Command("echo", "up")))
		}
	}
	rest := n.loadCPUs()
	ctx, cancel := context.WithTimeout(t.Context(), 3*testbed.Patience)
	defer cancel()
	var starts sync.WaitGroup
	for _, c := range containers {
		starts.Go(func() { assert.NoError(t, n.startContainer(ctx, c.ID)) })
	}
	starts.Wait()
	rest()
	n.WaitReady()
	for _, c := range containers {
		assert.Zero(t, c.WaitExit().GetExitCode())
		assert.Equal(t, "up\n", stdoutOf(c))
	}
}

// loadCPUs keeps every core busy until rest is called or the test ends.
func (n node) loadCPUs() (rest func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var loops sync.WaitGroup
	for range 2 * runtime.NumCPU() {
		loop := exec.CommandContext(ctx, "sh", "-c", "while :; do :; done")
		require.NoError(n.t, loop.Start())
		loops.Go(func() { _ = loop.Wait() })
	}
	rest = func() {
		cancel()
		loops.Wait()
	}
	n.t.Cleanup(rest)
	return rest
}

func (n node) taskAndShim(c *testbed.Container) (task, shim int) {
	n.t.Helper()
	p, _ := inventory.ReadProcess(n.pidOf(c))
	parent, _ := inventory.ReadProcess(p.Parent)
	require.True(n.t, parent.IsShim(), parent.Command)
	return p.PID, parent.PID
}

// freezeProcess stops a process until thaw is called or the test ends.
func (n node) freezeProcess(pid int) (thaw func()) {
	require.NoError(n.t, unix.Kill(pid, unix.SIGSTOP))
	thaw = sync.OnceFunc(func() { assert.NoError(n.t, unix.Kill(pid, unix.SIGCONT)) })
	n.t.Cleanup(thaw)
	return thaw
}

func TestFrozenShimHoldsUpOnlyItsPod(t *testing.T) {
	const count = 32
	n := use(t)
	pod := n.RunPod()
	var containers []*testbed.Container
	for range count {
		containers = append(containers, pod.Start())
	}
	first, last := containers[0], containers[count-1]
	pid, shim := n.taskAndShim(first)
	thaw := n.freezeProcess(shim)
	n.Server.Kill()
	n.Server.Start()
	n.requireUndisturbed(pod)
	for _, c := range containers {
		assert.Equal(t, running, c.Status().GetState())
	}

	// containerd gives up on a shim after a few seconds. These calls must not.
	stop := inBackground(func() error { return n.stopContainer(n.ctx(), last.ID, 0) })
	remove := inBackground(func() error { return n.removeContainer(n.ctx(), containers[1].ID) })
	time.Sleep(longSpell)
	thaw()
	require.NoError(t, errors.Join(stop(), remove()))
	assert.EqualValues(t, killedCode, last.WaitExit().GetExitCode())
	n.requireUntouched(first, pid)
}
