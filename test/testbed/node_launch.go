package testbed

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// scratchParent is on disk even where /tmp is not; overlayfs and the daemons need that.
	scratchParent   = "/var/tmp"
	scratchPrefix   = "criserver-testbed-"
	scratchVariable = "TESTBED_SCRATCH"
	// cgroupList, in the scratch directory, names the node's cgroups.
	cgroupList = "cgroups"
)

// launchNodes runs this binary on one node after another.
func (s *suite) launchNodes() (int, error) {
	backends, err := chosenBackends()
	if err != nil {
		return 0, err
	}
	if (s.twoNodes || s.defaultSettings) && (OnHost() || IsBuiltin()) {
		return 0, errors.New("this suite needs throw-away nodes that run criserver: unset TESTBED and CRISERVER")
	}
	if os.Geteuid() != 0 {
		return 0, errors.New("a node needs root: run this with sudo")
	}
	// go test ends an overdue binary with SIGQUIT, and a closed pipe must not skip the clean-up either.
	ctx, stop := signal.NotifyContext(context.Background(), unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT, unix.SIGPIPE)
	defer stop()

	env, err := s.nodeEnvironment(ctx)
	if err != nil {
		return 0, err
	}
	var server []byte
	if !OnHost() {
		removeAbandonedNodes()
		if server, err = loadServer(ctx); err != nil {
			return 0, err
		}
	}
	worst := 0
	for _, backend := range backends {
		fmt.Printf("testbed: BACKEND=%s STACK=%s\n", backend, Stack())
		code, err := s.launch(ctx, nodePlan{env: env, backend: backend, server: server})
		if err := errors.Join(context.Cause(ctx), err); err != nil {
			return 0, err
		}
		worst = max(worst, code)
	}
	return worst, nil
}

func chosenBackends() ([]string, error) {
	if stack := Stack(); stack != Debian && stack != Latest {
		return nil, fmt.Errorf("STACK is %q: want %s or %s", stack, Debian, Latest)
	}
	switch backend := Backend(); {
	case IsBuiltin() && backend != Containerd:
		return nil, errors.New("CRISERVER=builtin needs BACKEND=containerd")
	case backend == "":
		return []string{Docker, Containerd}, nil
	case backend == Docker, backend == Containerd:
		return []string{backend}, nil
	default:
		return nil, fmt.Errorf("BACKEND is %q: want %s or %s", backend, Docker, Containerd)
	}
}

// selfCommand runs this binary again, at the given stage.
func selfCommand(ctx context.Context, stage string, env []string) *exec.Cmd {
	// Without this log go test caches no result, which it would reuse although the server has changed.
	args := slices.DeleteFunc(slices.Clone(os.Args[1:]), func(arg string) bool {
		return strings.HasPrefix(arg, "-test.testlogfile")
	})
	cmd := exec.CommandContext(ctx, "/proc/self/exe", args...)
	cmd.Args[0] = os.Args[0]
	cmd.Env = append(slices.Clone(env), stageVariable+"="+stage)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	return cmd
}

// nodePlan is what a node starts with.
type nodePlan struct {
	env     []string
	backend string
	server  []byte
	// socket leads to the other node, if there are two.
	socket *os.File
	// started, if set, is called with the ID of the node's first process. An error from it ends the node.
	started func(pid int) error
}

func (p nodePlan) environment(more ...string) []string {
	return slices.Concat(p.env, []string{"BACKEND=" + p.backend}, more)
}

func (s *suite) launch(ctx context.Context, plan nodePlan) (int, error) {
	switch {
	case OnHost():
		return exitCode(selfCommand(ctx, stageRun, plan.environment()).Run())
	case s.twoNodes:
		return launchPair(ctx, plan)
	default:
		return launchNode(ctx, plan)
	}
}

// launchNode runs this binary in new namespaces. The end of their init takes every process,
// mount, link and firewall rule with it, which leaves only files and cgroups to remove.
func launchNode(ctx context.Context, plan nodePlan) (code int, err error) {
	scratch, err := os.MkdirTemp(scratchParent, scratchPrefix)
	if err != nil {
		return 0, err
	}
	inUse, err := lockPath(scratch, unix.LOCK_EX)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, keepLogs(scratch), removeNode(scratch), inUse.Close()) }()

	cgroups, err := planCgroups(filepath.Base(scratch))
	if err != nil {
		return 0, err
	}
	if err := writeFile(filepath.Join(scratch, cgroupList), strings.Join(cgroups, "\n")); err != nil {
		return 0, err
	}
	if err := createCgroups(cgroups); err != nil {
		return 0, err
	}
	binary := filepath.Join(scratch, nodeServerBinary)
	if err := os.MkdirAll(filepath.Dir(binary), 0o755); err != nil {
		return 0, err
	}
	if err := os.WriteFile(binary, plan.server, 0o755); err != nil {
		return 0, err
	}

	cmd := selfCommand(ctx, stageJoin, plan.environment(scratchVariable+"="+scratch))
	if plan.socket != nil {
		cmd.ExtraFiles = []*os.File{plan.socket}
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
	}
	cmd.Cancel = func() error {
		defer thawCgroups(cgroups...)
		return cmd.Process.Kill()
	}
	// The node's parent-death signal fires when the thread that started it ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	if plan.started != nil {
		if err := plan.started(cmd.Process.Pid); err != nil {
			_ = cmd.Cancel()
			_ = cmd.Wait()
			return 0, err
		}
	}
	return exitCode(cmd.Wait())
}

// exitCode separates a command's own failure from a failure to run it.
func exitCode(err error) (int, error) {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		if status, ok := exit.Sys().(syscall.WaitStatus); ok && status.Signaled() {
			return 128 + int(status.Signal()), nil
		}
		return exit.ExitCode(), nil
	}
	return 0, err
}

func keepLogs(scratch string) error {
	dir := os.Getenv("TESTBED_LOGS")
	if dir == "" {
		return nil
	}
	dir = filepath.Join(dir, filepath.Base(scratch))
	logs, err := filepath.Glob(filepath.Join(scratch, logDir, "*.log"))
	if err != nil {
		return err
	}
	for _, log := range logs {
		text, err := os.ReadFile(log)
		if err != nil {
			return err
		}
		if err := writeFile(filepath.Join(dir, filepath.Base(log)), string(text)); err != nil {
			return err
		}
	}
	fmt.Println("testbed: logs are in", dir)
	return nil
}

func removeNode(scratch string) error {
	if cgroups, err := os.ReadFile(filepath.Join(scratch, cgroupList)); err == nil {
		if err := removeCgroups(strings.Split(string(cgroups), "\n")); err != nil {
			return err
		}
	}
	return os.RemoveAll(scratch)
}

// removeAbandonedNodes cleans up after runs that were ended by SIGKILL. A live run holds its directory's lock.
func removeAbandonedNodes() {
	lists, _ := filepath.Glob(filepath.Join(scratchParent, scratchPrefix+"*", cgroupList))
	for _, list := range lists {
		scratch := filepath.Dir(list)
		// Anyone can write to the parent, so trust only a directory that root made.
		var stat unix.Stat_t
		if unix.Lstat(scratch, &stat) != nil || stat.Uid != 0 || stat.Mode&unix.S_IFMT != unix.S_IFDIR {
			continue
		}
		lock, err := lockPath(scratch, unix.LOCK_EX|unix.LOCK_NB)
		if err != nil {
			continue
		}
		if err := errors.Join(removeNode(scratch), lock.Close()); err != nil {
			fmt.Fprintln(os.Stderr, "testbed: an earlier run left a node behind:", err)
		}
	}
}

// lockPath holds a lock on a file or directory until the result is closed.
func lockPath(path string, how int) (*os.File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), how); err != nil {
		return nil, errors.Join(fmt.Errorf("lock %s: %w", path, err), file.Close())
	}
	return file, nil
}

func writeFile(path, content string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(content), 0o644)
}
