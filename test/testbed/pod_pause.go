package testbed

import (
	"errors"
	"strconv"
	"strings"
)

// WaitPause waits until the pod's pause container runs, and returns its PID. On containerd an ordinary pod
// gets one only once a container runs and nothing is starting, so this is slow in a parallel test.
func (n *Node) WaitPause(pod *Pod) (pid int) {
	n.t.Helper()
	return n.WaitPauseIn(ContainerdNamespace(), pod)
}

// WaitPauseIn is [Node.WaitPause] for a server that has a containerd namespace of its own.
func (n *Node) WaitPauseIn(namespace string, pod *Pod) (pid int) {
	n.t.Helper()
	Eventually(n.t, "the pause container of pod "+pod.ID, func() (err error) {
		for line := range strings.Lines(n.MustRun("ctr", "--namespace", namespace, "tasks", "list")) {
			if fields := strings.Fields(line); fields[0] == pod.ID && fields[2] == "RUNNING" {
				pid, err = strconv.Atoi(fields[1])
				return err
			}
		}
		return errors.New("it has no running task")
	})
	return pid
}
