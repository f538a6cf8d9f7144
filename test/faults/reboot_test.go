package faults

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

func TestReboot(t *testing.T) {
	n := use(t)
	pods := []*testbed.Pod{n.RunPod(hostPort(8080)), n.RunPod(sharedPID), n.RunPod(testbed.HostNetwork)}
	var live []*testbed.Container
	for _, pod := range pods {
		c := pod.Start(testbed.Shell("echo up; exec sleep 86400"))
		c.WaitOutput("up")
		live = append(live, c)
	}
	unstarted := pods[0].Create()
	finished := pods[0].Start(testbed.Shell("exit 5"))
	end := finished.WaitExit()

	n.reboot()

	n.requireListed(3, 5)
	for _, pod := range pods {
		assert.Equal(t, notReady, pod.Status().GetState())
	}
	for _, c := range live {
		assert.NotZero(t, c.WaitExit().GetExitCode())
		assert.Equal(t, "up\n", stdoutOf(c))
	}
	assert.Equal(t, end.GetExitCode(), finished.Status().GetExitCode())
	assert.Equal(t, end.GetFinishedAt(), finished.Status().GetFinishedAt())
	require.Error(t, n.startContainer(n.ctx(), unstarted.ID))
	for _, pod := range pods {
		pod.Stop()
	}
	assert.Empty(t, inventory.Leases())

	// kubelet now runs each pod again, as its next attempt.
	next := pods[0].Config
	next.Metadata.Attempt++
	again, err := n.runPod(n.ctx(), next)
	require.NoError(t, err)
	assert.Equal(t, "again\n", again.RunToExit(testbed.Command("echo", "again"), logAs("again.log")).Stdout)
}

// reboot cuts the node's power as far as its namespaces allow: processes, mounts, cgroups, /run and the boot ID go.
func (n node) reboot() {
	n.t.Helper()
	n.Server.Kill()
	n.Daemon.Kill()
	n.Containerd.Kill()
	n.killShimsAndContainers()

	for _, point := range slices.Backward(inventory.MountPoints(n.t)) {
		if strings.HasPrefix(point, "/run/") || strings.HasPrefix(point, "/var/lib/") {
			_ = unix.Unmount(point, unix.MNT_DETACH) // It may have gone with its peer. Any that stays fails the removal below.
		}
	}
	for _, path := range inventory.Glob("/run/*") {
		require.NoError(n.t, os.RemoveAll(path))
	}
	for _, dir := range inventory.ContainerCgroups() {
		testbed.Eventually(n.t, "an empty cgroup", func() error { return os.RemoveAll(dir) })
	}

	next, err := os.ReadFile("/proc/sys/kernel/random/uuid")
	require.NoError(n.t, err)
	file := filepath.Join("/var/lib", "boot-"+strings.TrimSpace(string(next)))
	require.NoError(n.t, os.WriteFile(file, next, 0o444))
	require.NoError(n.t, unix.Mount(file, inventory.BootID, "", unix.MS_BIND, ""))

	n.Server.Start()
	n.Containerd.Start()
	n.Daemon.Start()
	n.WaitReady()
}

// killShimsAndContainers kills the shims first, so that none reports an exit. The node has a PID
// namespace of its own, so they are all this suite's.
func (n node) killShimsAndContainers() {
	n.t.Helper()
	doomed := shimsAndDescendants(inventory.Processes())
	for _, pid := range doomed {
		_ = unix.Kill(pid, unix.SIGKILL) // It may have died with its PID namespace.
	}
	for _, pid := range doomed {
		n.waitGone(pid)
	}
}

// shimsAndDescendants puts parents before their children.
func shimsAndDescendants(all []inventory.Process) []int {
	var pids []int
	for _, p := range all {
		if p.IsShim() {
			pids = append(pids, p.PID)
		}
	}
	for i := 0; i < len(pids); i++ {
		for _, p := range all {
			if p.Parent == pids[i] {
				pids = append(pids, p.PID)
			}
		}
	}
	return pids
}
