package contract

import (
	"fmt"
	"path"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func TestPodGetsAPauseProcessOnceItRuns(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "on Docker every pod starts with one")
	n := testbed.Use(t)
	pod := n.RunPod()
	assert.Empty(t, containersInDaemon(n, pod.Config))
	c := pod.Start()
	limited, err := n.TryRunPod(n.PodConfig(func(config *runtimeapi.PodSandboxConfig) {
		config.Linux.Resources = kubeletResources(64, 50000, 512)
	}), testbed.CrunHandler)
	require.NoError(t, err)
	limited.Start()

	pause := n.WaitPause(pod)
	task, shim := containerdProcesses(t, n, c.ID)
	_, pauseShim := containerdProcesses(t, n, pod.ID)
	assert.Equal(t, shim, pauseShim)
	assert.Equal(t, namespaceLink(t, task, "net"), namespaceLink(t, pause, "net"))
	assert.Equal(t, "sleep\n", c.Sh("cat /proc/1/comm"))
	assert.Equal(t, "1\n", pod.RunToExit(testbed.Shell("echo $$")).Stdout, "a later container has its own PID namespace too")
	assert.Equal(t, pod.Config.GetLinux().GetCgroupParent(), path.Dir(controllerPath(t, pause, "memory")))

	beside := n.WaitPause(limited)
	assert.Equal(t, path.Dir(limited.Config.GetLinux().GetCgroupParent()), path.Dir(controllerPath(t, beside, "memory")), "the pod's limits do not pay for it")
	assert.Equal(t, "crun", runtimeOf(limited.ID))
	limited.Stop()
	assert.NoDirExists(t, procPath(beside, ""))

	require.NoError(t, syscall.Kill(pause, syscall.SIGKILL))
	testbed.Eventually(t, "a warning", func() error {
		for line := range strings.Lines(n.Server.Log()) {
			if strings.Contains(line, "no network figures") && strings.Contains(line, pod.ID) {
				return nil
			}
		}
		return fmt.Errorf("the log has none for pod %s", pod.ID)
	})
	assert.Equal(t, runtimeapi.PodSandboxState_SANDBOX_READY, pod.Status().GetState())
	n.Server.Restart() // A new server does not wait out the delay before the next try.
	assert.NotEqual(t, pause, n.WaitPause(pod))
	assert.Equal(t, task, mainProcess(t, n, c))

	sharing := pod.Start(func(config *runtimeapi.ContainerConfig) {
		config.Linux.SecurityContext.NamespaceOptions.Pid = runtimeapi.NamespaceMode_POD
	})
	assert.Equal(t, "pause\n", sharing.Sh("cat /proc/1/comm"))
	assert.Equal(t, 1, pauseProcessesOf(pod))
	pod.Remove()
	assert.Empty(t, containersInDaemon(n, pod.Config))
	containerdWaitGone(t, shim)
}
