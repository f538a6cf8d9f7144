package network

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"
)

// TestMain runs the tests in namespaces of their own, so that no fault in them can touch the machine.
func TestMain(m *testing.M) {
	const marker = "CRISERVER_NETWORK_TEST_ISOLATED"
	if os.Getenv(marker) != "" {
		os.Exit(m.Run())
	}
	child := exec.Command("/proc/self/exe", os.Args[1:]...)
	child.Env = append(os.Environ(), marker+"=1")
	child.Stdout, child.Stderr = os.Stdout, os.Stderr
	child.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWNET | syscall.CLONE_NEWIPC | syscall.CLONE_NEWUTS}
	if err := child.Start(); err != nil {
		fmt.Fprintln(os.Stderr, "these tests make namespaces, and need root:", err)
		os.Exit(1)
	}
	if child.Wait() != nil {
		os.Exit(1)
	}
}
