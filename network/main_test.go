package network

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/containernetworking/cni/libcni"
)

// TestMain runs the tests in namespaces of their own, so that no fault in them can touch the machine.
// Without root, a user namespace gives them the right to make those.
func TestMain(m *testing.M) {
	const marker = "CRISERVER_NETWORK_TEST_ISOLATED"
	if os.Getenv(marker) != "" {
		// GC reads other runtimes' attachments from here, and the machine's own may be for root alone.
		libcni.CacheDir = "/nonexistent"
		os.Exit(m.Run())
	}
	child := exec.Command("/proc/self/exe", os.Args[1:]...)
	child.Env = append(os.Environ(), marker+"=1")
	child.Stdout, child.Stderr = os.Stdout, os.Stderr
	child.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWNET | syscall.CLONE_NEWIPC | syscall.CLONE_NEWUTS}
	if os.Geteuid() != 0 {
		child.SysProcAttr.Cloneflags = syscall.CLONE_NEWUSER
		child.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		child.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	if err := child.Start(); err != nil {
		fmt.Fprintln(os.Stderr, "these tests make namespaces, and need root or unprivileged user namespaces:", err)
		os.Exit(1)
	}
	if child.Wait() != nil {
		os.Exit(1)
	}
}
