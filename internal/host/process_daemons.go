package host

import (
	"fmt"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
)

// Daemons returns the node's processes of a program. It leaves out those in containers, which may be
// nodes of their own, and criserver itself under another name.
func Daemons(program string) ([]int, error) {
	processes, err := listProcesses()
	var pids []int
	for _, process := range processes {
		if process.Comm == program && process.State != zombie && sameAsOurs(process.PID, "ns/pid") && !sameAsOurs(process.PID, "exe") {
			pids = append(pids, process.PID)
		}
	}
	return pids, err
}

// PodProcesses describes the containers that run in kubelet's cgroups, under the shims of the containerd namespaces
// that have this prefix. It needs no daemon, and containers go on running while theirs is away.
func PodProcesses(namespacePrefix string) ([]string, error) {
	processes, err := listProcesses()
	shims := shimsAmong(processes, namespacePrefix)
	var found []string
	for _, process := range processes {
		if shims[process.PPID] && process.State != zombie && inCgroupWith(process.PID, "kubepods") {
			found = append(found, fmt.Sprintf("%s (process %d)", process.Comm, process.PID))
		}
	}
	return found, err
}

// shimsAmong knows the node's shims by their PID namespace, since a daemon from a snap has a mount namespace of its own.
func shimsAmong(processes []procfs.ProcStat, namespacePrefix string) map[int]bool {
	shims := map[int]bool{}
	for _, process := range processes {
		if !strings.HasPrefix(process.Comm, "containerd-shim") || !sameAsOurs(process.PID, "ns/pid") {
			continue
		}
		args := readCommandLine(process.PID)
		if i := slices.Index(args, "-namespace"); i >= 0 && i+1 < len(args) && strings.HasPrefix(args[i+1], namespacePrefix) {
			shims[process.PID] = true
		}
	}
	return shims
}
