package testbed

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// joinCgroups moves the node's first process into its cgroups and a namespace rooted there.
// Only one thread enters a namespace, so that thread replaces the process.
func joinCgroups() error {
	runtime.LockOSThread()
	if err := unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0); err != nil {
		return fmt.Errorf("tie the node to its launcher: %w", err)
	}
	list, err := os.ReadFile(filepath.Join(os.Getenv(scratchVariable), cgroupList))
	if err != nil {
		return err
	}
	for dir := range strings.SplitSeq(string(list), "\n") {
		if err := enterCgroup(dir); err != nil {
			return err
		}
	}
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return fmt.Errorf("create a cgroup namespace: %w", err)
	}
	if err := os.Setenv(stageVariable, stageInit); err != nil {
		return err
	}
	return unix.Exec("/proc/self/exe", os.Args, os.Environ())
}

// runInit furnishes the node, starts the tests, and reaps orphans until the tests end.
func (s *suite) runInit() (int, error) {
	if os.Getpid() != 1 {
		return 0, fmt.Errorf("%s is for the testbed's own use: unset it", stageVariable)
	}
	if err := s.mountFilesystems(os.Getenv(scratchVariable)); err != nil {
		return 0, err
	}
	if err := nameNode(); err != nil {
		return 0, err
	}
	defer thawCgroups(cgroupRoot + "/freezer")

	tests := selfCommand(context.Background(), stageRun, os.Environ())
	if s.twoNodes {
		tests.ExtraFiles = []*os.File{inheritedSocket()}
	}
	if err := tests.Start(); err != nil {
		return 0, err
	}
	for {
		var status unix.WaitStatus
		switch pid, err := unix.Wait4(-1, &status, 0, nil); {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return 0, fmt.Errorf("wait for the tests: %w", err)
		case pid == tests.Process.Pid && status.Signaled():
			return 0, fmt.Errorf("the tests were ended by %s", unix.SignalName(status.Signal()))
		case pid == tests.Process.Pid:
			return status.ExitStatus(), nil
		}
	}
}

func (s *suite) mountFilesystems(scratch string) error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("detach the node's mounts from the host's: %w", err)
	}
	v2 := CgroupV2()
	if err := unix.Unmount("/sys", unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmount /sys: %w", err)
	}
	for _, dir := range []string{"var/lib", "var/log", "var/tmp", nodeDir + "/home"} {
		if err := os.MkdirAll(filepath.Join(scratch, dir), 0o755); err != nil {
			return err
		}
	}
	for _, m := range []struct{ kind, target, options string }{
		{"proc", "/proc", ""},
		{"sysfs", "/sys", ""},
		{"tmpfs", "/run", "mode=755"},
		{"tmpfs", "/dev/shm", ""},
		{"mqueue", "/dev/mqueue", ""},
	} {
		if _, err := os.Stat(m.target); err != nil {
			continue // creating it would change the host
		}
		if err := mount(m.kind, m.target, m.options); err != nil {
			return err
		}
	}
	if err := mountOverlay(scratch, "/etc"); err != nil {
		return err
	}
	if s.defaultSettings {
		if err := coverAddOnPaths(scratch); err != nil {
			return err
		}
	}
	if err := mountCgroups(v2); err != nil {
		return err
	}
	// /var/tmp comes last, because it hides the scratch directory.
	for _, dir := range []string{"/var/lib", "/var/log", "/var/tmp"} {
		if err := unix.Mount(filepath.Join(scratch, dir), dir, "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("mount %s: %w", dir, err)
		}
	}
	// As under systemd. These are new peer groups, so nothing propagates to the host.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""); err != nil {
		return fmt.Errorf("share the node's mounts: %w", err)
	}
	return nil
}

// mountOverlay keeps the node's changes to a directory of the host in the scratch directory.
func mountOverlay(scratch, dir string) error {
	upper := filepath.Join(scratch, "overlays", dir)
	work := upper + "-work"
	if err := errors.Join(os.MkdirAll(upper, 0o755), os.MkdirAll(work, 0o755)); err != nil {
		return err
	}
	if err := unix.Mount("overlay", dir, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", dir, upper, work)); err != nil {
		return fmt.Errorf("mount an overlay on %s: %w", dir, err)
	}
	return nil
}

func mount(kind, target, options string) error {
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(kind, target, kind, 0, options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", kind, target, err)
	}
	return nil
}

// nameNode gives the node its own identity, and hides the host's configuration in the overlay on /etc.
func nameNode() error {
	for _, name := range []string{"hosts", "resolv.conf", "docker", "containerd", "cni", "cdi", "nri", "criserver", "crictl.yaml", "kubernetes"} {
		if err := os.RemoveAll(filepath.Join("/etc", name)); err != nil {
			return err
		}
	}
	lo, err := netlink.LinkByName("lo")
	if err != nil {
		return fmt.Errorf("find the loopback interface: %w", err)
	}
	return errors.Join(
		netlink.LinkSetUp(lo),
		unix.Sethostname([]byte(thisNode().name)),
		writeFile("/etc/hosts", "127.0.0.1 localhost "+thisNode().name+"\n"),
		writeFile("/etc/resolv.conf", "nameserver 127.0.0.1\n"),
	)
}
