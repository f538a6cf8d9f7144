package faults

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

// The shim does not kill the children of a process that ends before its start has been answered.
// In a shared PID namespace nor does the kernel, and they hold the container's output open.
func TestChildrenOfAProcessThatEndsDuringItsStartAreKilled(t *testing.T) {
	const child = "sleep 11111"
	runs := func(prefix string) bool {
		return slices.ContainsFunc(inventory.Processes(), func(p inventory.Process) bool { return strings.HasPrefix(p.Command, prefix) })
	}
	shared := use(t).newScriptedRuntime()
	endDuringStart := func(n node) (c *testbed.Container, answer func(), start func() error) {
		pod, err := n.TryRunPod(n.PodConfig(sharedPID), "scripted")
		require.NoError(n.t, err)
		c = pod.Create(testbed.Command("sh", "-c", child+" & echo up; exit 7"))
		answer = shared.on(n).before("start", c.ID, `runc "$@" || exit; while [ -e "$rule" ]; do sleep 0.05; done; exit 0`)
		start = inBackground(func() error { return n.startContainer(n.ctx(), c.ID) })
		n.waitUntil("only the child to be left", func() bool { return runs(child) && !runs("sh -c "+child) })
		return c, answer, start
	}
	requireEnded := func(n node, c *testbed.Container) {
		assert.EqualValues(n.t, 7, c.WaitExit().GetExitCode())
		assert.Equal(n.t, "up\n", stdoutOf(c))
		n.waitUntil("the child to be killed", func() bool { return !runs(child) })
	}

	t.Run("by this server", func(t *testing.T) {
		n := use(t)
		c, answer, start := endDuringStart(n)
		answer()
		require.NoError(t, start())
		requireEnded(n, c)
	})

	t.Run("by the next server", func(t *testing.T) {
		n := use(t)
		c, answer, start := endDuringStart(n)
		n.Server.Kill()
		require.Error(t, start())
		answer()
		n.waitUntil("the task to end", func() bool { return strings.Contains(n.Ctr("tasks", "list"), "STOPPED") })
		n.Server.Start()
		requireEnded(n, c)
	})
}
