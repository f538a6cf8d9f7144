package kubernetes

import (
	"fmt"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"github.com/criserver/criserver/test/testbed"
)

// survivors are pods, one with each kind of PID namespace, that must outlive a disturbance.
type survivors []*corev1.Pod

func (c *cluster) runSurvivors() survivors {
	c.createPod("survivor", "containers: ["+sleeper+"]")
	return survivors{
		c.runPod("shared-survivor", "shareProcessNamespace: true\ncontainers: ["+sleeper+"]"),
		c.waitPod("survivor", "be ready", isReady),
	}
}

// assertUntouched first has kubelet run another pod to its end, which shows that it has listed the runtime again.
func (c *cluster) assertUntouched(pods survivors, after string) {
	c.t.Helper()
	c.createPod(after, `
restartPolicy: Never
containers: [{name: main, image: BUSYBOX, command: ["true"]}]`)
	assert.Equal(c.t, corev1.PodSucceeded, c.waitPod(after, "end", hasEnded).Status.Phase)

	for _, before := range pods {
		now := c.waitPod(before.Name, "be ready", isReady)
		assert.Equal(c.t, firstStatus(before).ContainerID, firstStatus(now).ContainerID, after)
		assert.Zero(c.t, firstStatus(now).RestartCount, after)
		assert.Equal(c.t, before.Status.PodIP, now.Status.PodIP, after)
		c.sh(before.Name, fmt.Sprintf("echo %s >/proc/$(pgrep -xo sleep)/fd/1", after))
		c.waitLog(before.Name, "main", after+"\n")
	}
}

func testRestarts(c *cluster) {
	pods := c.runSurvivors()

	c.Server.Restart()
	c.assertUntouched(pods, "server-restarted")

	c.Server.Kill()
	c.Server.Start()
	c.assertUntouched(pods, "server-killed")

	c.Containerd.Restart()
	c.assertUntouched(pods, "containerd-restarted")

	if testbed.IsDocker() {
		c.Dockerd.Restart()
		c.assertUntouched(pods, "dockerd-restarted")
	}
}

func testStartWithoutDaemon(c *cluster, kubelet *testbed.Process) {
	pods := c.runSurvivors()
	kubelet.Stop()
	c.Daemon.Stop()
	// A new server has only saved facts to answer kubelet's first calls with.
	c.Server.Restart()

	kubelet.Start()
	c.plane.WaitNodeReady(c.t, corev1.ConditionFalse)
	c.Daemon.Start()
	c.plane.WaitNodeReady(c.t, corev1.ConditionTrue)
	c.assertUntouched(pods, "daemon-back")
}
