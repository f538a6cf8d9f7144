package contract

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func TestPodTakesAPrivilegedDebugContainerLater(t *testing.T) {
	t.Parallel()
	pod := testbed.Use(t).RunPod()
	pod.Config.Linux.SecurityContext.Privileged = true // As kubelet sends it for `kubectl debug --profile=sysadmin`.
	result := pod.RunToExit(testbed.Shell("mount -t tmpfs none /tmp"), func(c *runtimeapi.ContainerConfig) { c.Linux.SecurityContext.Privileged = true })
	assert.Zero(t, result.ExitCode, result.Stderr)
}

func TestPodDomainNameAndUnusedHostIP(t *testing.T) {
	t.Parallel()
	pod := testbed.Use(t).RunPod(func(c *runtimeapi.PodSandboxConfig) {
		c.Linux.Sysctls = map[string]string{"kernel.domainname": "pods.test"}
		c.PortMappings = []*runtimeapi.PortMapping{{ContainerPort: 80, HostIp: "localhost"}}
	})
	assert.Equal(t, "pods.test\n", pod.RunToExit(testbed.Command("cat", "/proc/sys/kernel/domainname")).Stdout)
}

func TestStopSignalIsSentOnceAcrossRetries(t *testing.T) {
	t.Parallel()
	n := testbed.Use(t)
	c := n.RunPod().Start(testbed.Shell(`trap "echo term" TERM; echo ready; while :; do sleep 0.1; done`))
	c.WaitOutput("ready")
	testbed.Eventually(t, "a stop that times out has sent its signal", func() error {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := n.Runtime.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: c.ID, Timeout: 600})
		require.Error(t, err)
		if stdout, _ := c.Output(); !strings.Contains(stdout, "term") {
			return fmt.Errorf("the log has %q", stdout)
		}
		return nil
	})
	c.Stop(1)
	stdout, _ := c.Output()
	assert.Equal(t, "ready\nterm\n", stdout)
}

func TestDockerCommandsOnAPodsContainer(t *testing.T) {
	testbed.OnlyOn(t, testbed.Docker, "containerd can neither start an exited container again, nor copy its labels into an image")
	n := testbed.Use(t)
	c := n.RunPod().Start()
	n.Docker("commit", c.ID, "committed:1")
	c.Stop(0)
	n.Docker("start", c.ID)
	assert.Equal(t, "137", n.Docker("wait", c.ID), "a container that kubelet has replaced must not run again")

	c.Remove()
	n.Docker("run", "--detach", "--name", "users-own", "--network", "none", "committed:1")
	t.Cleanup(func() {
		n.Docker("rm", "--force", "users-own")
		n.Docker("rmi", "committed:1")
	})
	n.Server.Restart()
	listed, err := n.Runtime.ListContainers(t.Context(), &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{PodSandboxId: c.Pod.ID}})
	require.NoError(t, err)
	assert.Empty(t, listed.GetContainers(), "inherited labels do not make a container ours")
	assert.Equal(t, "true", n.Docker("inspect", "--format", "{{.State.Running}}", "users-own"))
}
