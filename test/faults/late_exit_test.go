package faults

import (
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// holdExit starts a container that exits with 3 while the OCI runtime hangs in starting a command in it.
// The shim holds the exit back until release is called.
func (r scriptedRuntime) holdExit() (c *testbed.Container, release func()) {
	n, cues := r.n, r.n.newCues()
	c = r.runPod().Start(cues.script("await go; exit 3"))
	pid := n.pidOf(c)
	release, _ = r.holdDuring("exec", c.ID, func() error {
		return errorOf(n.Runtime.ExecSync(n.ctx(), &runtimeapi.ExecSyncRequest{ContainerId: c.ID, Cmd: []string{"true"}}))
	})
	cues.signal("go")
	n.waitUntil("the process to end", func() bool { return !alive(pid) })
	return c, release
}

func TestStopInterruptsAnExecThatHangsInTheRuntime(t *testing.T) {
	n := use(t)
	c, _ := n.newScriptedRuntime().holdExit()
	require.NoError(t, n.stopContainer(n.ctx(), c.ID, 0))
	assert.EqualValues(t, 3, c.WaitExit().GetExitCode())
}

// A frozen dockerd stands for one that has yet to subscribe to its restarted containerd.
func TestExitThatDockerMissed(t *testing.T) {
	testbed.OnlyOn(t, testbed.Docker, "only dockerd stands between containerd's events and the server")
	n := use(t)
	cues := n.newCues()
	c := n.RunPod().Start(cues.script("await go; echo last; exit 3"))
	n.Dockerd.Freeze()
	n.Containerd.Kill()
	n.Containerd.Start()
	cues.signal("go")
	n.waitUntil("the task to end", func() bool { return regexp.MustCompile(c.ID + `.*STOPPED`).MatchString(n.Ctr("tasks", "list")) })
	time.Sleep(time.Second) // For the event to pass.
	n.Dockerd.Thaw()
	n.WaitReady()
	assert.EqualValues(t, 3, c.WaitExit().GetExitCode())
	assert.Equal(t, "last\n", stdoutOf(c))
}

// Docker, asked to signal a process that is gone, waits 10 s for the exit and then makes one up, with code 0.
func TestExitThatTheShimHoldsBackKeepsItsCode(t *testing.T) {
	n := use(t)
	runtime := n.newScriptedRuntime()
	heard, releaseHeard := runtime.holdExit()
	missed, releaseMissed := runtime.holdExit()
	for _, c := range []*testbed.Container{heard, missed} {
		inBackground(func() error { return n.stopContainer(n.ctx(), c.ID, 600) })
	}
	// The shim under Docker 20.10 answers no signal during an exec's start, so that Docker waits.
	if testbed.IsDocker() && !n.DockerAPIBefore(43) {
		n.waitUntil("Docker to make up the exits", func() bool {
			return n.Docker("inspect", "--format={{.State.Running}}", heard.ID, missed.ID) == "false\nfalse"
		})
	}
	time.Sleep(time.Second) // For the server to be misled, if it can be.

	releaseHeard()
	assert.EqualValues(t, 3, heard.WaitExit().GetExitCode())

	n.Server.Kill()
	releaseMissed()
	n.waitUntil("the task to end", func() bool {
		return !regexp.MustCompile(missed.ID + `.*RUNNING`).MatchString(n.Ctr("tasks", "list"))
	})
	n.Server.Start()
	assert.EqualValues(t, 3, missed.WaitExit().GetExitCode())
}
