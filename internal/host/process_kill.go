package host

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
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

// KillRuntimeExecs kills each run of the OCI runtime that is starting a command in the container.
func KillRuntimeExecs(containerID string) error { return killRuntime(containerID, "exec") }

func killRuntime(containerID string, verbs ...string) error {
	processes, err := listProcesses()
	for _, p := range processes {
		if runsRuntime(commandLine(p.PID), containerID, verbs) {
			err = errors.Join(err, kill(p.PID, func(int) bool { return true }))
		}
	}
	return err
}

// runsRuntime recognises the command line on which a shim runs the OCI runtime. It names the container
// last, and a log in its bundle (NewRunc in containerd's cmd/containerd-shim-runc-v2/process/init.go).
func runsRuntime(args []string, containerID string, verbs []string) bool {
	return containerID != "" && len(args) > 0 && args[len(args)-1] == containerID &&
		slices.ContainsFunc(args, func(arg string) bool { return slices.Contains(verbs, arg) }) &&
		slices.ContainsFunc(args, func(arg string) bool { return strings.HasSuffix(arg, "/"+containerID+"/log.json") })
}

// KillChildless kills the chosen processes that have no live child. args is nil for a process in a container.
func KillChildless(chosen func(pid int, args []string) bool) error {
	processes, err := listProcesses()
	parents := map[int]bool{}
	for _, p := range processes {
		parents[p.PPID] = parents[p.PPID] || p.State != zombie
	}
	for _, p := range processes {
		if parents[p.PID] || !chosen(p.PID, commandLine(p.PID)) {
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
			if seen[member.PID] {
				continue
			}
			seen[member.PID] = true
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
func relatives(processes []procfs.ProcStat, family map[int]bool, inContainer func(pid int) bool) []procfs.ProcStat {
	var found []procfs.ProcStat
	judged := map[int]bool{}
	for grew := true; grew; {
		grew = false
		for _, p := range processes {
			if judged[p.PID] || !family[p.PID] && !family[p.PPID] && !family[p.PGRP] && !family[p.Session] {
				continue
			}
			judged[p.PID] = true
			if inContainer(p.PID) {
				family[p.PID], grew = true, true
				found = append(found, p)
			}
		}
	}
	return found
}

// open returns a handle, backed by a pidfd, or nil if the PID no longer names the listed process.
func open(listed procfs.ProcStat) *os.Process {
	handle, err := os.FindProcess(listed.PID)
	if err != nil {
		return nil
	}
	if now, err := Stat(listed.PID); err != nil || now.Starttime != listed.Starttime {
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
