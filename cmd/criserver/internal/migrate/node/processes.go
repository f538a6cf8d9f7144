package node

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/criserver/criserver/internal/socket"
)

// Process is a running program.
type Process struct {
	PID int
	// Args begin with the program.
	Args []string
	// Binary is the program's file, and Directory is where it runs.
	Binary, Directory string
	// Service is the systemd service whose cgroup holds the process, if any.
	Service string
}

// Name is the program's name.
func (p Process) Name() string {
	// k3s rewrites its command line into one string.
	program, _, _ := strings.Cut(p.Args[0], " ")
	return filepath.Base(program)
}

// Flag returns the last value given to a flag of any of these names, which have no dashes in front.
func (p Process) Flag(names ...string) (value string, given bool) {
	for i, arg := range p.Args {
		name, text, joined := strings.Cut(arg, "=")
		// kubelet takes underscores for dashes.
		if !strings.HasPrefix(name, "-") || !slices.Contains(names, strings.ReplaceAll(strings.TrimLeft(name, "-"), "_", "-")) {
			continue
		}
		if !joined && i+1 < len(p.Args) {
			text = p.Args[i+1]
		}
		value, given = text, true
	}
	return value, given
}

// PathFlag is [Process.Flag] for a path, which it makes absolute. It returns fallback if there is none.
func (p Process) PathFlag(fallback string, names ...string) string {
	path, _ := p.Flag(names...)
	switch {
	case path == "":
		return fallback
	case filepath.IsAbs(path):
		return filepath.Clean(path)
	}
	return filepath.Join(p.Directory, path)
}

// Processes are the node's processes.
type Processes interface {
	// All leaves out those of containers, where a nested node may have a kubelet of its own.
	All() ([]Process, error)
	// Listener returns the process that opened a socket. For a socket unit that is systemd, process 1.
	Listener(ctx context.Context, socket string) (pid int, err error)
	// Environment returns the NAME=VALUE entries with which a process was started.
	Environment(pid int) ([]string, error)
}

// Proc is this machine's [Processes].
type Proc struct{}

// All implements [Processes].
func (Proc) All() (all []Process, err error) {
	own, err := os.Readlink("/proc/self/ns/pid")
	if err != nil {
		return nil, err
	}
	procs, err := procfs.AllProcs()
	if err != nil {
		return nil, err
	}
	// An error below is that of a process that has just ended.
	for _, proc := range procs {
		if namespace, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", proc.PID)); namespace != own {
			continue
		}
		process := Process{PID: proc.PID}
		if process.Args, _ = proc.CmdLine(); len(process.Args) == 0 {
			continue
		}
		binary, _ := proc.Executable()
		process.Binary = strings.TrimSuffix(binary, " (deleted)")
		process.Directory, _ = proc.Cwd()
		cgroups, _ := proc.Cgroups()
		process.Service = serviceOf(cgroups)
		all = append(all, process)
	}
	return all, nil
}

func serviceOf(cgroups []procfs.Cgroup) string {
	for _, cgroup := range cgroups {
		if cgroup.HierarchyID != 0 && !slices.Contains(cgroup.Controllers, "name=systemd") {
			continue
		}
		for name := range strings.SplitSeq(cgroup.Path, "/") {
			// user@.service holds a login's programs.
			if strings.HasSuffix(name, ".service") && !strings.HasPrefix(name, "user@") {
				return name
			}
		}
	}
	return ""
}

// Listener implements [Processes].
func (Proc) Listener(ctx context.Context, path string) (int, error) {
	return socket.ListenerPID(ctx, path)
}

// Environment implements [Processes].
func (Proc) Environment(pid int) ([]string, error) {
	proc, err := procfs.NewProc(pid)
	if err != nil {
		return nil, err
	}
	return proc.Environ()
}

// SameSocket reports whether two endpoints, with or without unix://, name one socket.
func SameSocket(a, b string) bool {
	clean := func(endpoint string) string {
		path := filepath.Clean(strings.TrimPrefix(endpoint, "unix://"))
		if rest, under := strings.CutPrefix(path, "/var/run/"); under {
			return "/run/" + rest
		}
		return path
	}
	return clean(a) == clean(b)
}
