package faults

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

// requireUndisturbed runs while something is stuck for good, so an answer that waited for it would never come.
func (n node) requireUndisturbed(stuck *testbed.Pod) {
	n.t.Helper()
	n.WaitReady()
	pods, containers := n.lists()
	require.NotNil(n.t, findByID(pods, stuck.ID))
	stuck.Status()
	for _, c := range containers {
		require.NoError(n.t, errorOf(n.containerStatus(n.ctx(), c.GetId())))
	}
	require.NoError(n.t, errorOf(n.Runtime.ListContainerStats(n.ctx(), &runtimeapi.ListContainerStatsRequest{})))
	require.NoError(n.t, errorOf(n.Runtime.ListPodSandboxStats(n.ctx(), &runtimeapi.ListPodSandboxStatsRequest{})))
	n.requireWorks()
}

func TestStuckDaemonCall(t *testing.T) {
	n := use(t)
	steps := n.intercept()
	pod := n.RunPod()
	live, starting, sibling := pod.Start(), pod.Create(), pod.Create()
	pid := n.pidOf(live)
	held := steps.hold(func(s step) bool { return strings.Contains(s.Text, live.ID) || strings.Contains(s.Text, starting.ID) })
	start := inBackground(func() error { return n.startContainer(n.ctx(), starting.ID) })
	held.waitCaught()

	n.requireUndisturbed(pod)
	assert.Equal(t, running, live.Status().GetState())
	assert.Equal(t, created, starting.Status().GetState())
	sibling.Start()
	sibling.Stop(0)

	n.Server.Kill()
	require.Error(t, start())
	n.Server.Start()
	n.requireUndisturbed(pod)
	assert.Equal(t, running, live.Status().GetState())

	held.release()
	n.requireUntouched(live, pid)
}

func TestStuckPlugin(t *testing.T) {
	n := use(t)
	steps := n.intercept()
	leaving, arriving := n.RunPod(), n.PodConfig()
	held := steps.hold(func(s step) bool {
		return before("bridge DEL", leaving.ID)(s) || before("bridge ADD", arriving.GetMetadata().GetUid())(s)
	})
	stop := inBackground(func() error { return n.stopPod(n.ctx(), leaving.ID) })
	run := inBackground(func() error { return errorOf(n.runPod(n.ctx(), arriving)) })
	n.waitUntil("both plugins to hang", func() bool { return held.caught.Load() == 2 })
	n.requireUndisturbed(leaving)
	held.release()
	require.NoError(t, errors.Join(stop(), run()))
}

func TestStuckPluginIsKilledAtItsDeadline(t *testing.T) {
	n := use(t)
	steps := n.intercept()
	pod := n.RunPod()
	steps.restartServer("--cni-timeout=6s")
	steps.hold(before("portmap DEL", ""))
	require.ErrorContains(t, n.stopPod(n.ctx(), pod.ID), "killed")
	assert.Len(t, inventory.Leases(), 1)
	assert.Equal(t, notReady, pod.Status().GetState())

	steps.lift()
	testbed.Eventually(t, "a retry to succeed", func() error { return n.stopPod(n.ctx(), pod.ID) })
	assert.Empty(t, inventory.Leases())
}

func TestFailedDELKeepsThePodListed(t *testing.T) {
	n := use(t)
	steps := n.intercept()
	var mu sync.Mutex
	var inputs []string
	record := func(refusal error) hook {
		return func(s step) error {
			if s.Done || !strings.HasPrefix(s.Name, "bridge ") {
				return nil
			}
			mu.Lock()
			defer mu.Unlock()
			inputs = append(inputs, s.Text)
			return refusal
		}
	}
	steps.set(record(nil))
	pod := n.RunPod()
	steps.set(record(errors.New("the network is down")))
	n.SetCNI(map[string]string{"10-other.conflist": strings.NewReplacer("testbed", "other", "10.88.", "10.89.").Replace(testbed.BridgeNetwork)})

	for range 2 {
		require.ErrorContains(t, n.stopPod(n.ctx(), pod.ID), "the network is down")
		require.ErrorContains(t, n.removePod(n.ctx(), pod.ID), "the network is down")
		assert.Equal(t, notReady, pod.Status().GetState())
		assert.Len(t, inventory.Leases(), 1)
		n.Server.Kill()
		n.Server.Start()
		n.requireListed(1, 0)
	}
	steps.set(record(nil))
	pod.Remove()
	assert.Empty(t, inventory.Leases())

	mu.Lock()
	defer mu.Unlock()
	arguments := func(input string) string { return input[:strings.IndexByte(input, '{')] }
	require.Greater(t, len(inputs), 5)
	for _, del := range inputs[1:] {
		assert.Equal(t, arguments(inputs[0]), arguments(del))
		assert.Contains(t, del, `"name":"testbed"`)
		assert.Contains(t, del, "10.88.0.0/16")
	}
}

// A pod that never started may still hold an address.
func TestFailedADDWhoseDELFailsIsListed(t *testing.T) {
	n := use(t)
	steps := n.intercept()
	steps.set(func(s step) error {
		if strings.HasPrefix(s.Name, "portmap ") {
			return errors.New("no firewall")
		}
		return nil
	})
	require.ErrorContains(t, errorOf(n.runPod(n.ctx(), n.PodConfig())), "no firewall")
	pods, _ := n.lists()
	require.Len(t, pods, 1)
	assert.Equal(t, notReady, pods[0].GetState())
	assert.Len(t, inventory.Leases(), 1)

	steps.lift()
	n.waitUntil("the server to try again by itself", func() bool { return len(inventory.Leases()) == 0 })
}

// deadMount covers dir with a filesystem whose server never answers, as with lost NFS.
func (n node) deadMount(dir string) (revive func()) {
	n.t.Helper()
	device, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	require.NoError(n.t, err)
	require.NoError(n.t, unix.Mount("dead", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other", device)))
	revive = sync.OnceFunc(func() {
		assert.NoError(n.t, unix.Close(device))
		assert.NoError(n.t, unix.Unmount(dir, unix.MNT_DETACH))
	})
	n.t.Cleanup(revive)
	return revive
}

func (n node) waitStuckOnDeadMount() {
	n.t.Helper()
	n.waitUntil("something to hang on the mount", func() bool {
		for _, path := range inventory.Glob("/proc/[0-9]*/task/*/wchan") {
			if waiting, _ := os.ReadFile(path); strings.HasPrefix(string(waiting), "fuse_") {
				return true
			}
		}
		return false
	})
}

func TestStuckMountSource(t *testing.T) {
	t.Run("at create", func(t *testing.T) {
		n := use(t)
		source := t.TempDir()
		pod := n.RunPod()
		config := pod.ContainerConfig(testbed.Mount(source, "/data"))
		revive := n.deadMount(source)
		create := inBackground(func() error { return errorOf(n.createContainer(n.ctx(), pod, config)) })
		n.waitStuckOnDeadMount()
		requireCode(t, codes.DeadlineExceeded, errorOf(n.createContainer(n.shortly(), pod, config)))

		n.requireUndisturbed(pod)
		pod.Stop()
		pod.Remove()
		revive()
		require.Error(t, create())
	})
	t.Run("at start", func(t *testing.T) {
		n := use(t)
		source := t.TempDir()
		pod := n.RunPod()
		c := pod.Create(testbed.Mount(source, "/data"))
		revive := n.deadMount(source)
		start := inBackground(func() error { return n.startContainer(n.ctx(), c.ID) })
		n.waitStuckOnDeadMount()
		n.requireUndisturbed(pod)

		n.Server.Kill()
		require.Error(t, start())
		n.Server.Start()
		n.requireUndisturbed(pod)
		revive()
	})
}

func TestStuckLogDirectory(t *testing.T) {
	n := use(t)
	cues := n.newCues()
	pod := n.RunPod()
	c := pod.Start(cues.script("echo before; await go; echo after"))
	c.WaitOutput("before")
	revive := n.deadMount(pod.Config.GetLogDirectory())
	for _, end := range []func(){n.Server.Kill, n.Server.Stop} {
		end()
		n.Server.Start()
		n.waitStuckOnDeadMount()
		n.requireUndisturbed(pod)
	}
	revive()
	cues.signal("go")
	require.Zero(t, c.WaitExit().GetExitCode())
	c.WaitOutput("after")
	assert.Equal(t, "before\nafter\n", stdoutOf(c))
}

// Debris that the daemon cannot remove must not keep the server from taking stock of the rest.
func TestStuckRemovalOfDebris(t *testing.T) {
	n := use(t)
	steps := n.intercept()
	pod := n.RunPod()
	live, debris := pod.Start(), pod.Create()
	lost, damaged := n.recordOf("containers", debris.ID), n.recordOf("pods", pod.ID)
	n.Server.Kill()
	require.NoError(t, os.RemoveAll(filepath.Dir(lost)))
	n.write(damaged, nil)
	held := steps.hold(before(onBackend("DELETE /containers/ID", "Containers/Delete"), debris.ID))
	n.Server.Start()
	held.waitCaught()
	n.requireUndisturbed(pod)
	assert.Equal(t, running, live.Status().GetState())
}
