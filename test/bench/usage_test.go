package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

var (
	usageMicros = regexp.MustCompile(`usage_usec (\d+)`)
	usageNanos  = regexp.MustCompile(`(\d+)`)
	pssKiB      = regexp.MustCompile(`(?m)^Pss: +(\d+)`)
	rssKiB      = regexp.MustCompile(`(?m)^Rss: +(\d+)`)
)

func number(path string, pattern *regexp.Regexp) (float64, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	match := pattern.FindSubmatch(text)
	if match == nil {
		return 0, os.ErrNotExist
	}
	return strconv.ParseFloat(string(match[1]), 64)
}

func cgroupCPU(b *testing.B, cgroup string) time.Duration {
	if testbed.CgroupV2() {
		micros, err := number(filepath.Join("/sys/fs/cgroup", cgroup, "cpu.stat"), usageMicros)
		require.NoError(b, err)
		return time.Duration(micros) * time.Microsecond
	}
	nanos, err := number(filepath.Join("/sys/fs/cgroup/cpuacct", cgroup, "cpuacct.usage"), usageNanos)
	require.NoError(b, err)
	return time.Duration(nanos)
}

// stackCPU is all that the node has used, short-lived programs such as runc and CNI plugins included, less this client.
func stackCPU(b *testing.B) time.Duration {
	var own syscall.Rusage
	require.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &own))
	return cgroupCPU(b, "/") - time.Duration(own.Utime.Nano()+own.Stime.Nano())
}

// otherCPU is all that the machine has used outside the node: kernel threads, other programs, and time stolen by a hypervisor.
func otherCPU(b *testing.B) time.Duration {
	proc, err := procfs.NewDefaultFS()
	require.NoError(b, err)
	stat, err := proc.Stat()
	require.NoError(b, err)
	cpu := stat.CPUTotal
	busy := cpu.User + cpu.Nice + cpu.System + cpu.IRQ + cpu.SoftIRQ + cpu.Steal
	return time.Duration(busy*float64(time.Second)) - cgroupCPU(b, "/")
}

// stackMiB sums the proportional set size of the server, the daemons, the shims and the pause processes.
func stackMiB(b *testing.B) float64 {
	processes, err := filepath.Glob("/proc/[0-9]*")
	require.NoError(b, err)
	self, err := os.ReadFile("/proc/self/comm")
	require.NoError(b, err)
	var total float64
	for _, process := range processes {
		name, _ := os.ReadFile(filepath.Join(process, "comm"))
		if filepath.Base(process) == "1" || slices.Contains([]string{"sh", "sleep", strings.TrimSpace(string(self))}, strings.TrimSpace(string(name))) {
			continue
		}
		kib, _ := number(filepath.Join(process, "smaps_rollup"), pssKiB) // A process may have just ended.
		total += kib / 1024
	}
	return total
}

func residentMiB(b *testing.B, pid int) float64 {
	kib, err := number(filepath.Join("/proc", strconv.Itoa(pid), "smaps_rollup"), rssKiB)
	require.NoError(b, err)
	return kib / 1024
}

var peakKiB = regexp.MustCompile(`(?m)^VmHWM:\s+(\d+)`)

// memoryWatch holds, for each of some processes, its status file and its resident KiB at the start.
type memoryWatch map[string]float64

// watchMemory resets the kernel's record of each process's peak. It leaves out a PID of 0, which is no process.
func watchMemory(b *testing.B, pids ...int) memoryWatch {
	watch := memoryWatch{}
	for _, pid := range pids {
		if pid == 0 {
			continue
		}
		require.NoError(b, os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", pid), []byte("5"), 0))
		status := fmt.Sprintf("/proc/%d/status", pid)
		kib, err := number(status, peakKiB)
		require.NoError(b, err)
		watch[status] = kib
	}
	return watch
}

func (w memoryWatch) peakGrowthMiB(b *testing.B) (total float64) {
	for status, before := range w {
		kib, err := number(status, peakKiB)
		require.NoError(b, err)
		total += (kib - before) / 1024
	}
	return total
}
