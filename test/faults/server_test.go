package faults

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

const lostBytes = "criserver_log_lost_bytes_total"

func TestServerAwayHoldsUpNoOutput(t *testing.T) {
	n := use(t)
	cues := n.newCues()
	pod := n.RunPod()
	// 8 MiB is far more than any pipe holds.
	steady := pod.Start(cues.script("lines 1 100; await go; lines 101 32000; signal printed; exec sleep 86400"))
	ending := pod.Start(cues.script("lines 1 100; await go; lines 101 4000; lines 1 50 >&2; exit 42"))
	n.waitLines(steady, 100)
	steadyPID, endingPID := n.pidOf(steady), n.pidOf(ending)

	n.Server.Kill()
	earliest := time.Now()
	cues.signal("go")
	cues.awaitPrinted()
	n.waitReaped(endingPID)
	time.Sleep(time.Second) // The exit's time must differ from the restart's.
	latest := time.Now()
	n.Server.Start()

	end := ending.WaitExit()
	stdout, stderr := ending.Output()
	require.NoError(t, numbered(stdout, 4000), "the log is whole when the exit shows")
	require.NoError(t, numbered(stderr, 50))
	assert.EqualValues(t, 42, end.GetExitCode())
	assert.WithinRange(t, time.Unix(0, end.GetFinishedAt()), earliest, latest)
	n.waitLines(steady, 32000)
	n.requireUntouched(steady, steadyPID)
	assert.Zero(t, n.metrics()[lostBytes])
}

func TestServerKilledWhileOutputFlows(t *testing.T) {
	n := use(t)
	cues := n.newCues()
	c := n.RunPod().Start(cues.script(`i=0; until [ -e /cues/end ] || [ $i -ge 100000 ]; do lines $((i+1)) $((i+100)); i=$((i+100)); sleep 0.01; done; echo $i >&2`))
	for round := range 8 {
		time.Sleep(time.Duration(round) * 23 * time.Millisecond) // This only moves the moment of the kill.
		if round%4 == 3 {
			n.Server.Stop()
		} else {
			n.Server.Kill()
		}
		n.Server.Start()
	}
	cues.signal("end")
	require.Zero(t, c.WaitExit().GetExitCode())
	stdout, stderr := c.Output()
	last, err := strconv.Atoi(strings.TrimSpace(stderr))
	require.NoError(t, err)
	require.NoError(t, numbered(stdout, last))
}

func TestServerKilledUnderATerminal(t *testing.T) {
	n := use(t)
	cues := n.newCues()
	c := n.RunPod().Start(cues.script("lines 1 10; await go; lines 11 100; signal printed; await end; lines 101 110"),
		func(config *runtimeapi.ContainerConfig) { config.Tty = true })
	n.waitLines(c, 10)
	n.Server.Kill()
	cues.signal("go")
	cues.awaitPrinted()
	n.Server.Start()
	n.waitLines(c, 100)
	cues.signal("end")
	require.Zero(t, c.WaitExit().GetExitCode())
	require.NoError(t, numbered(stdoutOf(c), 110))
}

// Docker's spool is bounded, and the loss is counted. containerd's loses nothing, and shrinks once it is read.
func TestSpoolTakesBoundedDisk(t *testing.T) {
	const last, bound = 32000, 2 << 20
	n := use(t)
	if testbed.IsDocker() {
		n.Server.Reconfigure("--docker-log-spool-size=1Mi")
	}
	cues := n.newCues()
	c := n.RunPod().Start(cues.script(fmt.Sprintf("lines 1 10; await go; lines 11 %d; signal printed; exec sleep 86400", last)))
	spool := onBackend("/var/lib/docker/containers/"+c.ID, filepath.Join(n.Server.Root, "containers"))
	n.waitLines(c, 10)

	n.Server.Kill()
	cues.signal("go")
	cues.awaitPrinted()
	if testbed.IsDocker() {
		assert.Less(t, diskUsed(spool), int64(bound))
	} else {
		assert.Greater(t, diskUsed(spool), int64(bound))
	}
	n.Server.Start()
	c.WaitOutput(fmt.Sprint(last, padding))

	n.waitUntil("the spool to be small", func() bool { return diskUsed(spool) < bound })
	if !testbed.IsDocker() {
		require.NoError(t, numbered(stdoutOf(c), last))
		return
	}
	assert.Positive(t, n.metrics()[lostBytes])
	previous := 0
	for line := range strings.Lines(stdoutOf(c)) {
		number, err := strconv.Atoi(strings.TrimSuffix(line, padding+"\n"))
		require.NoError(t, err)
		require.Greater(t, number, previous, "what is left is in order")
		previous = number
	}
}

func diskUsed(dir string) (bytes int64) {
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		var stat syscall.Stat_t
		if syscall.Lstat(path, &stat) == nil {
			bytes += stat.Blocks * 512
		}
		return nil
	})
	return bytes
}

func TestSIGTERMLetsACallFinish(t *testing.T) {
	n := use(t)
	steps := n.intercept()
	c := n.RunPod().Start()
	pid, config := n.pidOf(c), n.PodConfig()
	held := steps.hold(after("portmap ADD", ""))
	var pod *testbed.Pod
	run := inBackground(func() (err error) {
		pod, err = n.runPod(n.ctx(), config)
		return err
	})
	held.waitCaught()

	logged := len(n.Server.Log())
	n.Server.Signal(syscall.SIGTERM)
	n.waitUntil("the server to begin stopping", func() bool { return strings.Contains(n.Server.Log()[logged:], "Stopping") })
	held.release()
	require.NoError(t, run())
	n.waitUntil("the server to exit", func() bool { return n.Server.Pid() == 0 })
	assert.True(t, alive(pid))

	n.Server.Start()
	n.requireUntouched(c, pid)
	assert.Equal(t, ready, pod.Status().GetState())
}
