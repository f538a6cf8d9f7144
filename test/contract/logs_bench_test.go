package contract

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

// logsStackCPU returns the CPU time used so far by the server, the daemons and the shims.
func logsStackCPU(b *testing.B, n *testbed.Node) time.Duration {
	total := statsCPUOf(b, n.Server.Pid())
	names, err := filepath.Glob("/proc/[0-9]*/comm")
	require.NoError(b, err)
	for _, name := range names {
		comm, _ := os.ReadFile(name)
		if strings.HasPrefix(string(comm), "containerd") || string(comm) == "dockerd\n" {
			pid, err := strconv.Atoi(filepath.Base(filepath.Dir(name)))
			require.NoError(b, err)
			total += statsCPUOf(b, pid)
		}
	}
	return total
}

// logsCost returns the stack's CPU for each 100-byte line, printed one at a time with a pause between.
func logsCost(b *testing.B, n *testbed.Node, client *testbed.Client, lines int, pause string) float64 {
	control, pod := b.TempDir(), client.RunPod()
	defer pod.Remove()
	c := pod.Start(testbed.Mount(control, "/control"), testbed.Shell(fmt.Sprintf(`echo ready
		until [ -e /control/go ]; do usleep 10000; done
		i=0; while [ $((i+=1)) -le %d ]; do echo %s; %s; done; echo finished; touch /control/done; exec sleep 86400`,
		lines, strings.Repeat("x", 99), pause)))
	c.WaitOutput("ready")
	before := logsStackCPU(b, n)
	require.NoError(b, os.WriteFile(filepath.Join(control, "go"), nil, 0o600))
	testbed.Eventually(b, "the lines are printed", func() error {
		_, err := os.Stat(filepath.Join(control, "done"))
		return err
	})
	c.WaitOutput("finished")
	return float64(logsStackCPU(b, n)-before) / float64(time.Microsecond) / float64(lines)
}

// BenchmarkLogsCPU measures a logged line at three rates. On containerd its own CRI plugin is the peer.
func BenchmarkLogsCPU(b *testing.B) {
	for _, rate := range []struct {
		name, pause string
		lines       int
	}{{"flood", ":", 300_000}, {"500-a-second", "usleep 1500", 2500}, {"10-a-second", "usleep 100000", 120}} {
		b.Run(rate.name, func(b *testing.B) {
			n := testbed.Use(b)
			ours := logsCost(b, n, n.Client, rate.lines, rate.pause)
			b.ReportMetric(ours, "µs/line")
			if !testbed.IsDocker() {
				n.Daemon.Reconfigure(testbed.DaemonConfig{CRIPlugin: true})
				plugin := n.Connect(testbed.ContainerdSocket)
				plugin.WaitReady()
				b.ReportMetric(ours/logsCost(b, n, plugin, rate.lines, rate.pause), "ours/plugin")
			}
		})
	}
}
