package cgroup

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// groupOf makes a group from ordinary files, so that both versions are tested on any node.
func groupOf(t *testing.T, unified bool, files map[string]string) Group {
	dir := t.TempDir()
	for name, text := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	if unified {
		return Group{dirs: map[string]string{unifiedKey: dir}}
	}
	group := Group{dirs: map[string]string{}}
	for _, controller := range v1Controllers {
		group.dirs[controller] = dir
	}
	return group
}

var v1Files = map[string]string{
	"cpuacct.usage": "70000000\n", "cpuacct.stat": "user 4\nsystem 3\n",
	"cpu.stat":   "nr_periods 9\nnr_throttled 2\nthrottled_time 5000\n",
	"cpu.shares": "2\n", "cpu.cfs_period_us": "100000\n", "cpu.cfs_quota_us": "20000\n",
	"memory.usage_in_bytes": "1000\n", "memory.limit_in_bytes": "4000\n", "memory.memsw.limit_in_bytes": "4500\n",
	"memory.stat": "rss 1\ninactive_file 1\nhierarchical_memsw_limit 4500\ntotal_cache 400\ntotal_rss 500\ntotal_rss_huge 1\n" +
		"total_mapped_file 60\ntotal_dirty 70\ntotal_swap 80\ntotal_pgfault 11\ntotal_pgmajfault 12\ntotal_inactive_file 300\n",
	"memory.max_usage_in_bytes": "2000\n", "memory.kmem.usage_in_bytes": "100\n", "memory.failcnt": "6\n",
	"memory.soft_limit_in_bytes": "9223372036854771712\n", "memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n",
	"blkio.throttle.io_service_bytes_recursive": "8:16 Read 10\n8:16 Write 20\n8:16 Total 30\nTotal 30\n",
	"blkio.throttle.io_serviced_recursive":      "8:16 Read 1\n8:16 Write 2\n8:16 Total 3\nTotal 3\n",
	"pids.current":                              "5\n", "pids.max": "max\n", "cgroup.procs": "1\n2\n", "child/cgroup.procs": "3\n",
}

var v2Files = map[string]string{
	"cpu.stat":   "usage_usec 70000\nuser_usec 40000\nsystem_usec 30000\nnr_periods 9\nnr_throttled 2\nthrottled_usec 5\n",
	"cpu.weight": "1\n", "cpu.max": "20000 100000\n",
	"memory.current": "1000\n", "memory.max": "4000\n", "memory.swap.current": "80\n", "memory.swap.max": "500\n",
	"memory.stat": "anon 500\nfile 400\nkernel 100\nkernel_stack 1\nfile_mapped 60\nfile_dirty 70\ninactive_file 300\npgfault 11\npgmajfault 12\n",
	"memory.peak": "2000\n", "memory.min": "0\n", "memory.events": "low 0\nhigh 0\nmax 6\noom 1\noom_kill 3\noom_group_kill 1\n",
	"io.stat":      "8:16 rbytes=10 wbytes=20 rios=1 wios=2 dbytes=0 dios=0\n",
	"io.pressure":  "some avg10=1.50 avg60=2.00 avg300=0.25 total=7\nfull avg10=0.00 avg60=0.00 avg300=0.00 total=3\n",
	"pids.current": "5\n", "pids.max": "max\n", "cgroup.procs": "1\n2\n", "child/cgroup.procs": "3\n",
}

func TestBothVersionsGiveTheSameFigures(t *testing.T) {
	for name, group := range map[string]Group{"v1": groupOf(t, false, v1Files), "v2": groupOf(t, true, v2Files)} {
		t.Run(name, func(t *testing.T) {
			used, err := group.CPUUsage()
			require.NoError(t, err)
			assert.EqualValues(t, 70_000_000, used)
			assert.Equal(t, CPUDetail{
				UserNanos: 40_000_000, SystemNanos: 30_000_000, Periods: 9, ThrottledPeriods: 2, ThrottledNanos: 5000,
				Shares: 2, PeriodMicros: 100_000, QuotaMicros: 20_000,
			}, group.CPUDetail())

			memory, err := group.Memory()
			require.NoError(t, err)
			assert.Equal(t, Memory{
				Usage: 1000, RSS: 500, Cache: 400, InactiveFile: 300, MappedFile: 60, Dirty: 70,
				PageFaults: 11, MajorFaults: 12, Limit: 4000, HasSwap: true, Swap: 80, SwapLimit: 500,
			}, memory)
			assert.EqualValues(t, 700, memory.WorkingSet())
			assert.Equal(t, MemoryDetail{Peak: 2000, Kernel: 100, LimitHits: 6, OOMKills: 3}, group.MemoryDetail())
			kills, err := group.OOMKills()
			require.NoError(t, err)
			assert.EqualValues(t, 3, kills)

			assert.Equal(t, map[Device]DeviceIO{{8, 16}: {ReadBytes: 10, WriteBytes: 20, Reads: 1, Writes: 2}}, group.IO())
			threads, limit := group.Threads()
			assert.EqualValues(t, 5, threads)
			assert.Equal(t, Unlimited, limit)
			pids, err := group.Processes()
			require.NoError(t, err)
			assert.Equal(t, []int{1, 2, 3}, pids)
		})
	}
}

func TestPressure(t *testing.T) {
	group := groupOf(t, true, v2Files)
	assert.Equal(t, &Pressure{Some: Stall{7000, 1.5, 2, 0.25}, Full: Stall{TotalNanos: 3000}}, group.Pressure("io"))
	assert.Nil(t, group.Pressure("cpu"))
	assert.Nil(t, groupOf(t, false, v2Files).Pressure("io"))
}

func TestFiguresNeverWrapBelowZero(t *testing.T) {
	assert.Zero(t, Memory{Usage: 1, InactiveFile: 2}.WorkingSet())
	left, limited := Limit(1).Left(2)
	assert.Zero(t, left)
	assert.True(t, limited)
	for _, none := range []string{"max\n", "-1\n", "9223372036854771712\n", "9223372036854710272\n"} {
		_, limited = parseLimit([]byte(none)).Left(0)
		assert.False(t, limited, none)
	}
}

func TestVanishedGroup(t *testing.T) {
	for _, group := range []Group{{}, groupOf(t, false, nil), groupOf(t, true, nil)} {
		_, err := group.CPUUsage()
		require.ErrorIs(t, err, fs.ErrNotExist)
		_, err = group.Memory()
		require.ErrorIs(t, err, fs.ErrNotExist)
		_, err = group.Processes()
		require.ErrorIs(t, err, fs.ErrNotExist)
	}
}

func TestLongFile(t *testing.T) {
	pids, err := groupOf(t, true, map[string]string{"cgroup.procs": strings.Repeat("123456\n", 5000)}).Processes()
	require.NoError(t, err)
	assert.Len(t, pids, 5000)
}

func FuzzFiles(f *testing.F) {
	for _, files := range []map[string]string{v1Files, v2Files, {"": "some avg10=NaN avg60=+Inf avg300=-1 total=\n"}} {
		for _, text := range files {
			f.Add([]byte(text))
		}
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var memory Memory
		parseFields(text, []field{{"anon", &memory.Usage}, {"inactive_file", &memory.InactiveFile}})
		require.LessOrEqual(t, memory.WorkingSet(), memory.Usage)
		require.LessOrEqual(t, parseLimit(text), Unlimited)

		pressure := parsePressure(text)
		for _, stall := range []Stall{pressure.Some, pressure.Full} {
			for _, share := range []float64{stall.Avg10, stall.Avg60, stall.Avg300} {
				require.True(t, share >= 0 && share <= 100, share)
			}
		}
		traffic := map[Device]DeviceIO{}
		parseIOStat(text, traffic)
		parseBlkio(text, traffic, true)
		require.LessOrEqual(t, len(traffic), strings.Count(string(text), ":"))
		for _, pid := range appendPIDs(nil, text) {
			require.Positive(t, pid)
		}
	})
}
