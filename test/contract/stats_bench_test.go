package contract

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

const statsBenchFiles = 100_000

var statsMakeFiles = fmt.Sprintf("mkdir /files; cd /files; seq %d | xargs touch", statsBenchFiles)

// BenchmarkStatsIgnoreLayerSize lists a container with a huge layer and one with an empty layer, in turn.
func BenchmarkStatsIgnoreLayerSize(b *testing.B) {
	n := testbed.Use(b)
	empty, full := n.RunPod().Start(), n.RunPod().Start()
	full.Sh(statsMakeFiles)
	statsAwait(b, "the count", statsBenchFiles, 2*statsBenchFiles, func() *runtimeapi.UInt64Value {
		return statsOf(b, n.Client, full).GetWritableLayer().GetInodesUsed()
	})
	took := map[*testbed.Container][]time.Duration{}
	for b.Loop() {
		for _, c := range []*testbed.Container{empty, full} {
			began := time.Now()
			_, err := n.Runtime.ListContainerStats(b.Context(), &runtimeapi.ListContainerStatsRequest{Filter: &runtimeapi.ContainerStatsFilter{Id: c.ID}})
			took[c] = append(took[c], time.Since(began))
			require.NoError(b, err)
		}
	}
	median := func(c *testbed.Container) float64 {
		slices.Sort(took[c])
		return took[c][len(took[c])/2].Seconds()
	}
	b.ReportMetric(median(full)/median(empty), "full/empty")
}

// statsCPUOf returns the CPU time that a process's living threads have used.
func statsCPUOf(t testing.TB, pid int) time.Duration {
	threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))
	require.NoError(t, err)
	require.NotEmpty(t, threads)
	var total time.Duration
	for _, thread := range threads {
		var nanos int64
		text, _ := os.ReadFile(thread)
		_, _ = fmt.Sscan(string(text), &nanos)
		total += time.Duration(nanos)
	}
	return total
}

// BenchmarkStatsLeaveTheDaemonIdle compares the daemon's CPU in tenths of a second with a scrape and
// without. They come in random order, so that the daemon's own timers fall on both alike.
func BenchmarkStatsLeaveTheDaemonIdle(b *testing.B) {
	const rounds = 200
	n := testbed.Use(b)
	for range 10 {
		n.RunPod().Start().Sh("mkdir /files; cd /files; touch $(seq 1000)")
	}
	require.NoError(b, statsScrape(b.Context(), n.Client))
	random := rand.New(rand.NewPCG(1, 2))
	used := map[bool]time.Duration{}
	for b.Loop() {
		for _, round := range random.Perm(2 * rounds) {
			scraping, before, next := round < rounds, statsCPUOf(b, n.Daemon.Pid()), time.After(100*time.Millisecond)
			if scraping {
				require.NoError(b, statsScrape(b.Context(), n.Client))
			}
			<-next
			used[scraping] += statsCPUOf(b, n.Daemon.Pid()) - before
		}
	}
	b.ReportMetric(used[true].Seconds()/used[false].Seconds(), "scraped/quiet")
	b.ReportMetric(float64((used[true]-used[false]).Microseconds())/float64(rounds*b.N), "daemon-µs/scrape")
}

// BenchmarkStatsOnAFullNode has 110 pods that all keep running, with 1,000 files each and one huge layer.
func BenchmarkStatsOnAFullNode(b *testing.B) {
	n := testbed.Use(b)
	const wakeEachSecond = "; echo made; mkfifo /never; while :; do read -t 1 <>/never; done"
	var writer *testbed.Container
	for range 109 {
		writer = n.RunPod().Start(testbed.Shell("mkdir /files; cd /files; touch $(seq 1000)" + wakeEachSecond))
	}
	n.RunPod().Start(testbed.Shell(statsMakeFiles + wakeEachSecond)).WaitOutput("made")

	b.Run("ListContainerStats", func(b *testing.B) {
		cpu := statsCPUOf(b, n.Server.Pid())
		for b.Loop() {
			_, err := n.Runtime.ListContainerStats(b.Context(), &runtimeapi.ListContainerStatsRequest{})
			require.NoError(b, err)
		}
		b.ReportMetric(1000*(statsCPUOf(b, n.Server.Pid())-cpu).Seconds()/float64(b.N), "server-cpu-ms/op")
	})
	b.Run("Write200MiB", func(b *testing.B) {
		var slowest time.Duration
		start, cpu := time.Now(), statsCPUOf(b, n.Server.Pid())
		for i := range uint64(5) {
			writer.Sh(fmt.Sprintf("dd if=/dev/zero of=/big%d bs=1M count=200", i))
			written := time.Now()
			for statsOf(b, n.Client, writer).GetWritableLayer().GetUsedBytes().GetValue() < (i+1)*200*statsMiB {
				require.Less(b, time.Since(written), testbed.Patience)
				time.Sleep(250 * time.Millisecond)
			}
			slowest = max(slowest, time.Since(written))
		}
		b.ReportMetric(slowest.Seconds(), "worst-s-to-show")
		b.ReportMetric(100*(statsCPUOf(b, n.Server.Pid())-cpu).Seconds()/time.Since(start).Seconds(), "server-%core")
	})
}
