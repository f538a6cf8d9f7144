package kubernetes

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func testInitContainers(c *cluster) {
	pod := c.runPod("init", `
volumes: [{name: work, emptyDir: {}}]
initContainers:
- {name: first, image: BUSYBOX, command: [sh, -c, "echo one >>/work/order"], volumeMounts: [{name: work, mountPath: /work}]}
- {name: second, image: BUSYBOX, command: [sh, -c, "echo two >>/work/order"], volumeMounts: [{name: work, mountPath: /work}]}
containers:
- {name: main, image: BUSYBOX, command: [sleep, "86400"], volumeMounts: [{name: work, mountPath: /work}]}`)
	assert.Equal(c.t, "one\ntwo\ninit", c.sh("init", "cat /work/order; hostname"))
	assert.Contains(c.t, c.sh("init", "head -n 1 /etc/hosts"), "Kubernetes-managed")
	assert.Regexp(c.t, `^10\.88\.`, pod.Status.PodIP)
	assert.Regexp(c.t, "^"+testbed.Backend()+"://[0-9a-f]{64}$", firstStatus(pod).ContainerID)
	assert.Contains(c.t, firstStatus(pod).ImageID, "@sha256:")
}

func testProbes(c *cluster) {
	c.runPod("probes", `
terminationGracePeriodSeconds: 1
containers:
- name: main
  image: NGINX
  startupProbe: {tcpSocket: {port: 80}, periodSeconds: 1, failureThreshold: 120}
  readinessProbe: {httpGet: {port: 80}, periodSeconds: 1, timeoutSeconds: 30}
  livenessProbe: {exec: {command: [sh, -c, "test ! -e /tmp/sick"]}, periodSeconds: 2, timeoutSeconds: 30, failureThreshold: 1}`)
	c.sh("probes", "(sleep 1; touch /tmp/sick) >/dev/null 2>&1 &")
	pod := c.waitPod("probes", "restart and be ready again", func(pod *corev1.Pod) bool {
		return firstStatus(pod).RestartCount > 0 && isReady(pod)
	})
	assert.EqualValues(c.t, 1, firstStatus(pod).RestartCount)
	assert.NotNil(c.t, firstStatus(pod).LastTerminationState.Terminated)
}

func testLimits(c *cluster) {
	c.createPod("greedy", `
restartPolicy: Never
containers:
- {name: main, image: BUSYBOX, command: [dd, if=/dev/zero, of=/dev/null, bs=200M], resources: {limits: {memory: 32Mi}}}`)
	c.runPod("limits", `
containers:
- {name: main, image: BUSYBOX, command: [sleep, "86400"], resources: {limits: {memory: 64Mi, cpu: 200m}, requests: {cpu: 10m}}}`)
	assert.Equal(c.t, []string{"67108864", "20000"}, c.cgroupLimits("limits"))

	end := firstStatus(c.waitPod("greedy", "end", hasEnded)).State.Terminated
	require.NotNil(c.t, end)
	assert.Equal(c.t, "OOMKilled", end.Reason)
	assert.EqualValues(c.t, 137, end.ExitCode)
}

func testDelete(c *cluster) {
	dir := c.t.TempDir()
	pod := c.runPod("delete", fmt.Sprintf(`
terminationGracePeriodSeconds: 100
volumes: [{name: out, hostPath: {path: %q}}]
containers:
- name: main
  image: BUSYBOX
  command: [sh, -c, "trap 'echo term >>/out/steps; exit' TERM; echo waiting; sleep 86400 & wait"]
  lifecycle: {preStop: {exec: {command: [sh, -c, "echo hook >>/out/steps"]}}}
  volumeMounts: [{name: out, mountPath: /out}]`, dir))
	c.waitLog("delete", "main", "waiting")
	c.kubectl("delete", "pod", "delete")

	steps, err := os.ReadFile(filepath.Join(dir, "steps"))
	require.NoError(c.t, err)
	assert.Equal(c.t, "hook\nterm\n", string(steps))
	assert.NoFileExists(c.t, "/var/lib/cni/networks/testbed/"+pod.Status.PodIP, "the address is released")
	testbed.Eventually(c.t, "kubelet to remove the container", func() error {
		list, err := c.Runtime.ListContainers(c.t.Context(), &runtimeapi.ListContainersRequest{
			Filter: &runtimeapi.ContainerFilter{LabelSelector: map[string]string{"io.kubernetes.pod.uid": string(pod.UID)}},
		})
		if len(list.GetContainers()) > 0 {
			return fmt.Errorf("still listed: %v", list)
		}
		return err
	})
}

func testResize(c *cluster) {
	before := c.runPod("resize", `
containers:
- {name: main, image: BUSYBOX, command: [sleep, "86400"], resources: {limits: {memory: 64Mi, cpu: 200m}, requests: {memory: 32Mi, cpu: 10m}}}`)
	for _, size := range []struct{ memory, cpu, cgroup string }{
		{"128Mi", "400m", "134217728 40000"},
		{"96Mi", "300m", "100663296 30000"},
	} {
		c.kubectl("patch", "pod", "resize", "--subresource=resize", "--patch",
			fmt.Sprintf(`{"spec": {"containers": [{"name": "main", "resources": {"limits": {"memory": %q, "cpu": %q}}}]}}`, size.memory, size.cpu))
		after := c.waitPod("resize", "report "+size.memory+" and "+size.cpu, func(pod *corev1.Pod) bool {
			resources := firstStatus(pod).Resources
			return resources != nil && resources.Limits.Memory().String() == size.memory && resources.Limits.Cpu().String() == size.cpu
		})
		assert.Equal(c.t, strings.Fields(size.cgroup), c.cgroupLimits("resize"))
		assert.Equal(c.t, firstStatus(before).ContainerID, firstStatus(after).ContainerID)
	}
}
