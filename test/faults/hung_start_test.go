package faults

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

// requireInterrupted checks a start that a stop has overtaken, and removes its pod.
func (n node) requireInterrupted(c *testbed.Container, start func() error) {
	n.t.Helper()
	require.Error(n.t, start())
	if end, err := n.containerStatus(n.ctx(), c.ID); status.Code(err) != codes.NotFound {
		require.NoError(n.t, err)
		assert.NotEqual(n.t, running, end.GetState())
	}
	c.Pod.Remove()
	assert.Empty(n.t, inventory.Glob("/run/containerd/runc/*/"+c.ID, "/run/docker/runtime-runc/*/"+c.ID))
}

func TestHungStartIsInterrupted(t *testing.T) {
	outer := use(t)
	shared := outer.newScriptedRuntime()
	for _, hang := range []struct {
		verb, by string
		end      func(node, *testbed.Container)
	}{
		{"create", "StopContainer", func(n node, c *testbed.Container) {
			c.Stop(1)
			assert.Equal(n.t, "StartError", c.Status().GetReason())
			assert.Contains(n.t, c.Status().GetMessage(), "stopped before its start")
			assert.Equal(n.t, "up\n", c.Pod.RunToExit(testbed.Command("echo", "up")).Stdout, "the pod is still of use")
		}},
		{"start", "RemoveContainer", func(_ node, c *testbed.Container) { c.Remove() }},
		{"start", "StopPodSandbox", func(n node, c *testbed.Container) {
			c.Pod.Stop()
			assert.Empty(n.t, inventory.Leases())
		}},
		{"create", "RemovePodSandbox", func(_ node, c *testbed.Container) { c.Pod.Remove() }},
		{"create", "a caller that gives up as soon as crictl does", func(n node, c *testbed.Container) {
			n.waitUntil("the pod to be removed", func() bool { return n.removePod(n.shortly(), c.Pod.ID) == nil })
		}},
		{"create", "the next server", func(n node, c *testbed.Container) {
			n.Server.Kill()
			n.Server.Start()
			c.Pod.Remove()
		}},
	} {
		t.Run(fmt.Sprintf("in %s, by %s", hang.verb, hang.by), func(t *testing.T) {
			n := use(t)
			runtime := shared.on(n)
			c := runtime.runPod().Create()
			_, start := runtime.holdDuring(hang.verb, c.ID, func() error { return n.startContainer(n.ctx(), c.ID) })
			hang.end(n, c)
			n.requireInterrupted(c, start)
			n.waitUntil("the runtime to be killed", func() bool {
				return !slices.ContainsFunc(inventory.Processes(), func(p inventory.Process) bool { return strings.Contains(p.Command, c.ID) })
			})
		})
	}

	// runsc does this where it cannot start a container.
	t.Run("that the runtime left created, and will not signal", func(t *testing.T) {
		n := use(t)
		runtime := shared.on(n)
		c := runtime.runPod().Create()
		runtime.before("start", c.ID, "echo cannot start >&2; exit 1")
		runtime.before("kill", c.ID, "echo cannot signal a container in state created >&2; exit 1")
		n.requireInterrupted(c, func() error { return n.startContainer(n.ctx(), c.ID) })
	})

	t.Run("of a pause container, by the next server", func(t *testing.T) {
		n := use(t)
		config := n.PodConfig(sharedPID)
		audit := n.auditFromHere()
		_, run := shared.on(n).holdDuring("create", anyContainer, func() error { return errorOf(n.TryRunPod(config, "scripted")) })
		n.Server.Kill()
		require.Error(t, run())
		n.Server.Start()
		audit()
	})
}

func TestStartThatTheDaemonNeverAnswersIsInterrupted(t *testing.T) {
	n := use(t)
	steps := n.intercept()
	c := n.RunPod().Create()
	held := steps.hold(before(startStep(), c.ID))
	start := inBackground(func() error { return n.startContainer(n.ctx(), c.ID) })
	held.waitCaught()
	c.Pod.Stop()
	assert.Equal(t, "StartError", c.WaitExit().GetReason())
	held.release()
	n.requireInterrupted(c, start)
}

func TestStartThatHangsOnADeadMountIsInterrupted(t *testing.T) {
	n := use(t)
	source := t.TempDir()
	c := n.RunPod().Create(testbed.Mount(source, "/data"))
	n.deadMount(source)
	start := inBackground(func() error { return n.startContainer(n.ctx(), c.ID) })
	n.waitStuckOnDeadMount()
	c.Pod.Stop()
	assert.Empty(t, inventory.Leases())
	n.requireInterrupted(c, start)
}
