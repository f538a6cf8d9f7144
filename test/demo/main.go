// Command demo runs a pod with crictl on a throw-away node, and on a terminal leaves a shell there.
package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/test/testbed"
)

const (
	workDir = "/var/tmp"
	// clearScreen is how crictl stats begins, which would wipe out the steps before it.
	clearScreen = "\033[2J\033[H"

	podJSON = `{
  "metadata": {"name": "demo", "namespace": "default", "uid": "demo"},
  "hostname": "demo",
  "log_directory": "/var/log/pods/demo",
  "linux": {"cgroup_parent": "/demo", "security_context": {"namespace_options": {"pid": 1}}}
}
`
	containerJSON = `{
  "metadata": {"name": "hello"},
  "image": {"image": "` + testbed.BusyboxImage + `"},
  "command": ["sh", "-c", "echo Hello from $(hostname); exec sleep 86400"],
  "labels": {"io.kubernetes.pod.name": "demo", "io.kubernetes.pod.namespace": "default"},
  "log_path": "hello.log",
  "linux": {"security_context": {"namespace_options": {"pid": 1}}}
}
`
)

func main() {
	os.Exit(testbed.Run(func() int {
		if err := errors.Join(demonstrate(), offerShell()); err != nil {
			fmt.Fprintln(os.Stderr, "demo:", err)
			return 1
		}
		return 0
	}))
}

func demonstrate() error {
	err := errors.Join(
		os.Chdir(workDir),
		os.MkdirAll("/var/log/pods/demo", 0o755),
		os.WriteFile("pod.json", []byte(podJSON), 0o644),
		os.WriteFile("container.json", []byte(containerJSON), 0o644),
	)
	if err != nil {
		return err
	}
	var s session
	s.run("crictl", "version")
	s.run("crictl", "pull", testbed.BusyboxImage)
	pod := shortID(s.run("crictl", "runp", "pod.json"))
	container := shortID(s.run("crictl", "create", pod, "container.json", "pod.json"))
	s.run("crictl", "start", container)
	s.run("crictl", "pods")
	s.run("crictl", "ps")
	s.waitForOutput("/var/log/pods/demo/hello.log")
	s.run("crictl", "logs", container)
	s.run("crictl", "exec", container, "ip", "-4", "address", "show", "eth0")
	s.run("crictl", "stats", container)
	if testbed.IsDocker() {
		s.run("docker", "ps", "--format={{.ID}} {{.Names}}")
	} else {
		s.run("ctr", "--namespace=k8s.io", "tasks", "list")
	}
	return s.err
}

// session shows commands and their output, up to the first that fails.
type session struct{ err error }

func (s *session) run(command ...string) string {
	if s.err != nil {
		return ""
	}
	shown := make([]string, len(command))
	for i, word := range command {
		if shown[i] = word; strings.Contains(word, " ") {
			shown[i] = "'" + word + "'"
		}
	}
	fmt.Printf("\n$ %s\n", strings.Join(shown, " "))
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	fmt.Print(strings.TrimPrefix(string(out), clearScreen))
	if err != nil {
		s.err = fmt.Errorf("%s: %w", strings.Join(shown, " "), err)
	}
	return string(out)
}

func (s *session) waitForOutput(path string) {
	for deadline := time.Now().Add(testbed.Patience); s.err == nil; time.Sleep(20 * time.Millisecond) {
		if info, err := os.Stat(path); err == nil && info.Size() > 0 {
			return
		}
		if time.Now().After(deadline) {
			s.err = fmt.Errorf("nothing was logged to %s", path)
		}
	}
}

func shortID(output string) string { return fmt.Sprintf("%.13s", output) }

func offerShell() error {
	if _, err := unix.IoctlGetTermios(unix.Stdin, unix.TCGETS); err != nil {
		return nil // not a terminal
	}
	fmt.Println("\nThis shell is on the node. Try crictl; the logs are in /var/log. Leaving it removes the node.")
	shell := exec.Command("bash", "--norc")
	shell.Env = append(os.Environ(), "PS1="+testbed.Backend()+`-node:\w# `)
	shell.Stdin, shell.Stdout, shell.Stderr = os.Stdin, os.Stdout, os.Stderr
	// In the foreground by itself, so that Ctrl-C reaches the user's command and does not end the node.
	shell.SysProcAttr = &syscall.SysProcAttr{Foreground: true}
	if err := shell.Start(); err != nil {
		return err
	}
	_ = shell.Wait() // its exit code is only that of the user's last command
	return nil
}
