package upgrade

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// exhaustMemory is killed under any limit in these tests.
const exhaustMemory = "exec dd if=/dev/zero of=/dev/null bs=256M count=1"

func limited(memory int64) testbed.ContainerOption {
	return func(config *runtimeapi.ContainerConfig) {
		resources := config.Linux.Resources
		resources.MemoryLimitInBytes, resources.MemorySwapLimitInBytes, resources.CpuQuota = memory, memory, 100_000
	}
}

// cues is a directory through which the test and its containers signal each other while no server runs.
type cues struct {
	t   *testing.T
	dir string
}

// script runs a shell script that may use "await NAME".
func (c cues) script(script string) testbed.ContainerOption {
	return func(config *runtimeapi.ContainerConfig) {
		testbed.Mount(c.dir, "/cues")(config)
		testbed.Shell(`await() { until [ -e /cues/$1 ]; do sleep 0.1; done; }; ` + script)(config)
	}
}

func (c cues) signal(name string) {
	require.NoError(c.t, os.WriteFile(filepath.Join(c.dir, name), nil, 0o644))
}

// A counter is a container that prints 1, 2, 3 and so on, until SIGTERM makes it exit with 3.
type counter struct {
	*testbed.Container
	t *testing.T
	// tally is a file that grows by a byte after each line.
	tally string
}

func (c cues) startCounter(pod *testbed.Pod, name string, options ...testbed.ContainerOption) counter {
	tally := filepath.Join(c.dir, name)
	c.signal(name)
	script := `trap 'end=1' TERM; i=0; until [ "$end" ]; do i=$((i+1)); echo $i; echo >>/cues/` + name + `; sleep 0.05; done; exit 3`
	return counter{pod.Start(append(options, c.script(script))...), c.t, tally}
}

func (c counter) printed() int {
	info, err := os.Stat(c.tally)
	require.NoError(c.t, err)
	return int(info.Size())
}

// awaitMore waits until the container has printed further lines, whether or not a server logs them.
func (c counter) awaitMore() {
	goal := c.printed() + 5
	testbed.Eventually(c.t, "the container to print", func() error {
		if printed := c.printed(); printed < goal {
			return fmt.Errorf("it is at line %d of %d", printed, goal)
		}
		return nil
	})
}

// logged checks that the log files hold the lines from 1 on, each once and in order, and returns how many.
func (c counter) logged() int {
	c.t.Helper()
	rotated, err := filepath.Glob(c.LogPath() + ".*")
	require.NoError(c.t, err)
	lines := 0
	for line := range strings.Lines(testbed.JoinLog(testbed.ReadLog(c.t, append(rotated, c.LogPath())...), "stdout")) {
		if strings.HasSuffix(line, "\n") {
			lines++
			require.Equal(c.t, strconv.Itoa(lines), strings.TrimRight(line, "\r\n"), "line %d of %s", lines, c.tally)
		}
	}
	return lines
}

// awaitLogged waits until the log has caught up with lines that are printed from now on.
func (c counter) awaitLogged() {
	goal := c.printed() + 2
	testbed.Eventually(c.t, "the log to catch up", func() error {
		if logged := c.logged(); logged < goal {
			return fmt.Errorf("it is at line %d of %d", logged, goal)
		}
		return nil
	})
}

// pidIn reads the process ID from a verbose status. It is 0 where there is no process.
func pidIn(t *testing.T, info map[string]string) int {
	t.Helper()
	var parsed struct{ PID int }
	require.NoError(t, json.Unmarshal([]byte(info["info"]), &parsed))
	return parsed.PID
}

func pidOf(t *testing.T, n *testbed.Node, c *testbed.Container) int {
	t.Helper()
	reply, err := n.Runtime.ContainerStatus(t.Context(), &runtimeapi.ContainerStatusRequest{ContainerId: c.ID, Verbose: true})
	require.NoError(t, err)
	pid := pidIn(t, reply.GetInfo())
	require.NotZero(t, pid)
	return pid
}
