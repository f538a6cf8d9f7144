package host

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// maxRounds bounds the search for new children. Each round stops what it finds, so two are usual.
const maxRounds = 32

// KillTree kills the process with this host PID, its session, its process group and its descendants.
// It signals only processes whose cgroup path holds containerID, so a reused PID harms nothing
// outside the container. It is no error if they have all ended.
func KillTree(pid int, containerID string) error {
	if pid <= 1 || containerID == "" {
		return fmt.Errorf("cannot kill process %d of container %q: both must be known", pid, containerID)
	}
	return kill(pid, func(pid int) bool { return InContainer(pid, containerID) })
}

// KillListed kills the container's processes until list names none. It gives up on one that is stuck
// in the kernel, which will die as it comes out, after a number of rounds: a spell in which we do not
// run uses none up.
func KillListed(ctx context.Context, containerID string, list func() []int) {
	const rounds, pause = 1000, 2 * time.Millisecond
	for round := 0; round < rounds && ctx.Err() == nil; round++ {
		killed := false
		for _, pid := range list() {
			if handle, err := OpenProcess(pid, containerID); err == nil {
				killed = handle.Signal(unix.SIGKILL) == nil || killed
				handle.Close()
			}
		}
		if !killed {
			return
		}
		time.Sleep(pause)
	}
}

// KillRuntime kills each run of the OCI runtime that is creating or starting the container, with its descendants.
func KillRuntime(containerID string) error { return killRuntime(containerID, "create", "start") }

// KillRuntimeExecs kills each run of the OCI runtime that is starting a command in the container.
func KillRuntimeExecs(containerID string) error { return killRuntime(containerID, "exec") }

// killRuntime goes by the command line, on which a shim names the container last, and a log in its
// bundle (NewRunc in containerd's cmd/containerd-shim-runc-v2/process/init.go).
func killRuntime(containerID string, verbs ...string) error {
	if containerID == "" {
		return nil
	}
	processes, err := listProcesses()
	for _, p := range processes {
		args := commandLine(p.pid)
		if args[len(args)-1] == containerID && slices.ContainsFunc(args, func(arg string) bool { return slices.Contains(verbs, arg) }) &&
			slices.ContainsFunc(args, func(arg string) bool { return strings.HasSuffix(arg, "/"+containerID+"/log.json") }) {
			err = errors.Join(err, kill(p.pid, func(int) bool { return true }))
		}
	}
	return err
}

// commandLine returns one empty word for a process that has ended, or is outside the node's mount
// namespace. Reading a container's would hang while that waits for a page of a dead filesystem.
func commandLine(pid int) []string {
	own, _ := os.Readlink("/proc/self/ns/mnt")
	if its, _ := os.Readlink(procFile(pid, "ns/mnt")); its != own {
		return []string{""}
	}
	cmdline, _ := os.ReadFile(procFile(pid, "cmdline"))
	return strings.Split(strings.TrimSuffix(string(cmdline), "\x00"), "\x00")
}

// KillChildless kills the processes that have no live child, and are chosen.
func KillChildless(chosen func(pid int, args []string) bool) error {
	processes, err := listProcesses()
	parents := map[int]bool{}
	for _, p := range processes {
		parents[p.parent] = parents[p.parent] || !p.zombie
	}
	for _, p := range processes {
		if parents[p.pid] || !chosen(p.pid, commandLine(p.pid)) {
			continue
		}
		if handle := open(p); handle != nil {
			err = errors.Join(err, send(handle, unix.SIGKILL), handle.Release())
		}
	}
	return err
}

// kill stops the whole tree before it kills any of it: a dead parent no longer leads to its children.
func kill(root int, inContainer func(pid int) bool) error {
	var errs []error
	var stopped []*os.Process
	family := map[int]bool{root: true}
	seen := map[int]bool{}
	for range maxRounds {
		processes, err := listProcesses()
		if err != nil {
			errs = append(errs, err)
			break
		}
		before := len(stopped)
		for _, member := range relatives(processes, family, inContainer) {
			if seen[member.pid] {
				continue
			}
			seen[member.pid] = true
			if handle := open(member); handle != nil {
				errs = append(errs, send(handle, unix.SIGSTOP))
				stopped = append(stopped, handle)
			}
		}
		if len(stopped) == before {
			break
		}
	}
	for _, handle := range stopped {
		errs = append(errs, send(handle, unix.SIGKILL), handle.Release())
	}
	return errors.Join(errs...)
}

// relatives returns the processes that are in family or tied to one that is, and adds them to it.
func relatives(processes []process, family map[int]bool, inContainer func(pid int) bool) []process {
	var found []process
	judged := map[int]bool{}
	for grew := true; grew; {
		grew = false
		for _, p := range processes {
			if judged[p.pid] || !family[p.pid] && !family[p.parent] && !family[p.group] && !family[p.session] {
				continue
			}
			judged[p.pid] = true
			if inContainer(p.pid) {
				family[p.pid], grew = true, true
				found = append(found, p)
			}
		}
	}
	return found
}

// open returns a handle, backed by a pidfd, or nil if the PID no longer names the listed process.
func open(listed process) *os.Process {
	handle, err := os.FindProcess(listed.pid)
	if err != nil {
		return nil
	}
	if now, ok := readProcess(listed.pid); !ok || now.started != listed.started {
		_ = handle.Release()
		return nil
	}
	return handle
}

func send(handle *os.Process, sig unix.Signal) error {
	if err := handle.Signal(sig); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return fmt.Errorf("signal process %d: %w", handle.Pid, err)
	}
	return nil
}

type process struct {
	pid, parent, group, session int
	// started, in clock ticks since boot, tells a process from a later one with its PID.
	started string
	zombie  bool
}

func listProcesses() ([]process, error) {
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return nil, fmt.Errorf("list processes: %w", err)
	}
	var processes []process
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if p, ok := readProcess(pid); ok {
				processes = append(processes, p)
			}
		}
	}
	return processes, nil
}

func readProcess(pid int) (process, bool) {
	stat, err := os.ReadFile(procFile(pid, "stat"))
	if err != nil {
		return process{}, false
	}
	// The command's name comes first, in parentheses, and may hold any text.
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	const state, parent, group, session, started = 0, 1, 2, 3, 19
	if len(fields) <= started {
		return process{}, false
	}
	number := func(field int) int {
		n, _ := strconv.Atoi(string(fields[field]))
		return n
	}
	return process{pid, number(parent), number(group), number(session), string(fields[started]), string(fields[state]) == "Z"}, true
}

func procFile(pid int, name string) string { return "/proc/" + strconv.Itoa(pid) + "/" + name }
