package host

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
)

const zombie = "Z"

// InContainer reports whether the process is in a cgroup of this container.
func InContainer(pid int, containerID string) bool {
	return containerID != "" && inCgroupWith(pid, containerID)
}

// inCgroupWith reports whether the path of one of the process's cgroups has this text in it.
func inCgroupWith(pid int, text string) bool {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return false
	}
	groups, _ := process.Cgroups() // It has none if it has just ended.
	return slices.ContainsFunc(groups, func(group procfs.Cgroup) bool { return strings.Contains(group.Path, text) })
}

// Alive reports whether the process is in this container, and has not exited.
func Alive(pid int, containerID string) bool {
	stat, err := Stat(pid)
	return err == nil && stat.State != zombie && InContainer(pid, containerID)
}

// Stat describes a process.
func Stat(pid int) (procfs.ProcStat, error) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return procfs.ProcStat{}, err
	}
	return process.Stat()
}

func listProcesses() ([]procfs.ProcStat, error) {
	processes, err := procfs.AllProcs()
	if err != nil {
		return nil, fmt.Errorf("list processes: %w", err)
	}
	var stats []procfs.ProcStat
	for _, process := range processes {
		if stat, err := process.Stat(); err == nil {
			stats = append(stats, stat)
		}
	}
	return stats, nil
}

func sameAsOurs(pid int, file string) bool {
	ours, oursErr := os.Stat("/proc/self/" + file)
	its, itsErr := os.Stat(fmt.Sprintf("/proc/%d/%s", pid, file))
	return oursErr == nil && itsErr == nil && os.SameFile(ours, its)
}

// commandLine returns nil for a process that has ended, or is outside the node's mount namespace. The
// kernel reads a command line from the process's memory, so reading a container's would hang for as
// long as that waits for a page from a dead filesystem.
func commandLine(pid int) []string {
	if !sameAsOurs(pid, "ns/mnt") {
		return nil
	}
	return readCommandLine(pid)
}

func readCommandLine(pid int) []string {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return nil
	}
	args, _ := process.CmdLine()
	return args
}
