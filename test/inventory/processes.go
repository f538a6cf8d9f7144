package inventory

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/criserver/criserver/test/testbed"
)

// Process is a process of the node.
type Process struct {
	PID, Parent int
	Command     string
}

// IsShim reports whether it is one of containerd's shims.
func (p Process) IsShim() bool {
	program, _, _ := strings.Cut(p.Command, " ")
	return strings.HasPrefix(filepath.Base(program), "containerd-shim")
}

// Processes lists the node's live processes.
func Processes() []Process {
	var all []Process
	for _, dir := range Glob("/proc/[0-9]*") {
		pid, _ := strconv.Atoi(filepath.Base(dir))
		if p, alive := ReadProcess(pid); alive {
			all = append(all, p)
		}
	}
	return all
}

// ReadProcess describes a process. A zombie is not alive.
func ReadProcess(pid int) (p Process, alive bool) {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil || len(stat) == 0 {
		return p, false
	}
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	parent, _ := strconv.Atoi(fields[1])
	return Process{pid, parent, strings.ReplaceAll(string(command), "\x00", " ")}, fields[0] != "Z"
}

func otherProcesses(n *testbed.Node) []string {
	var others []string
	expected := []int{1, os.Getpid(), n.Server.Pid(), n.Daemon.Pid(), n.Containerd.Pid()}
	for _, p := range Processes() {
		if p.IsShim() {
			others = append(others, fmt.Sprint("shim ", p.PID, " ", p.Command))
		} else if !slices.Contains(expected, p.PID) {
			others = append(others, fmt.Sprint(p.PID, " ", p.Command))
		}
	}
	return others
}

// heldByProcess finds what lives on only because a process has it open: namespaces and deleted files.
func heldByProcess(pid int) []string {
	var held []string
	for _, fd := range Glob(fmt.Sprintf("/proc/%d/fd/*", pid)) {
		target, _ := os.Readlink(fd)
		kind, _, _ := strings.Cut(target, ":")
		if strings.HasSuffix(target, " (deleted)") || slices.Contains([]string{"/", "net", "ipc", "uts", "user", "mnt", "pid"}, kind) {
			held = append(held, target)
		}
	}
	own, _ := os.Readlink("/proc/self/ns/net")
	for _, link := range Glob(fmt.Sprintf("/proc/%d/task/*/ns/net", pid)) {
		if target, err := os.Readlink(link); err == nil && target != own {
			held = append(held, "a thread in "+target)
		}
	}
	return held
}
