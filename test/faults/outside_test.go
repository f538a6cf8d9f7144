package faults

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

func (n node) killFromOutside(id string) {
	n.t.Helper()
	if testbed.IsDocker() {
		n.Docker("kill", id)
	} else {
		n.Ctr("tasks", "kill", "--signal", "KILL", id)
	}
}

func (n node) removeFromOutside(id string) {
	n.t.Helper()
	if testbed.IsDocker() {
		n.Docker("rm", "--force", id)
		return
	}
	// The server may get to the ended task first.
	n.Run("ctr", "--namespace", "k8s.io", "tasks", "rm", "--force", id)
	n.waitUntil("ctr to remove the container", func() bool {
		return n.Run("ctr", "--namespace", "k8s.io", "containers", "rm", id).ExitCode == 0
	})
}

func TestOutsideChangesShowInTheStatus(t *testing.T) {
	for name, serverIsAway := range map[string]bool{"while the server runs": false, "while the server is away": true} {
		t.Run(name, func(t *testing.T) {
			n := use(t)
			pod, beheaded := n.RunPod(), n.RunPod(sharedPID)
			killed, removed, unstarted, bystander := pod.Start(), pod.Start(), pod.Create(), pod.Start()
			orphan, pid := beheaded.Start(), n.pidOf(bystander)
			if serverIsAway {
				n.Server.Kill()
			}
			n.killFromOutside(killed.ID)
			n.removeFromOutside(removed.ID)
			n.removeFromOutside(unstarted.ID)
			n.killFromOutside(beheaded.ID)
			n.Server.Start()

			assert.EqualValues(t, killedCode, killed.WaitExit().GetExitCode())
			assert.NotZero(t, removed.WaitExit().GetExitCode())
			assert.NotZero(t, unstarted.WaitExit().GetExitCode())
			assert.EqualValues(t, killedCode, orphan.WaitExit().GetExitCode())
			n.waitPodNotReady(beheaded)
			n.requireUntouched(bystander, pid)
			n.requireListed(2, 5)
		})
	}
}

func TestPruneLosesNoExit(t *testing.T) {
	n := use(t)
	pod := n.RunPod()
	live, finished := pod.Start(), pod.Start(testbed.Shell("echo done; exit 5"))
	pid, end := n.pidOf(live), finished.WaitExit()
	if testbed.IsDocker() {
		require.Contains(t, n.Docker("system", "prune", "--force"), finished.ID)
	} else {
		n.removeFromOutside(finished.ID)
	}
	n.Server.Restart()
	assert.Equal(t, end.String(), finished.Status().String())
	assert.Equal(t, "done\n", stdoutOf(finished))
	n.requireUntouched(live, pid)
}

func TestStrangersAreNeverTouched(t *testing.T) {
	n := use(t)
	ids := map[string]string{}
	// One is plain. The other is another server's, and looks like the debris of a create.
	for name, labels := range map[string][]string{
		"plain": {"io.kubernetes.pod.uid=stranger"},
		"others": {
			"io.criserver.owner=/var/lib/another", "io.criserver.role=container",
			"io.criserver.key=" + strings.Repeat("a", 64), "io.criserver.pod.key=" + strings.Repeat("b", 64),
		},
	} {
		var flags []string
		for _, label := range labels {
			flags = append(flags, "--label", label)
		}
		if testbed.IsDocker() {
			ids[name] = n.Docker(append(append([]string{"create", "--network=none"}, flags...), testbed.BusyboxImage, "true")...)
		} else {
			n.Ctr(append(append([]string{"containers", "create"}, flags...), testbed.BusyboxImage, name, "true")...)
			ids[name] = name
		}
		t.Cleanup(func() { n.removeFromOutside(ids[name]) })
	}

	n.Server.Kill()
	n.Server.Start()
	n.requireListed(0, 0)
	for _, id := range ids {
		require.Error(t, n.startContainer(n.ctx(), id))
		require.NoError(t, n.removeContainer(n.ctx(), id))
		require.NoError(t, n.removePod(n.ctx(), id))
	}
	n.requireWorks()
	for _, id := range ids {
		assert.Contains(t, inventory.DaemonObjects(n.Node), onBackend("Docker container ", "container ")+id)
	}
}
