package kubernetes

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/criserver/criserver/test/dockershim"
	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

const (
	adoptedURL = "http://" + nodeIP + ":18081"
	// restartable runs until it is told to exit.
	restartable = `command: [sh, -c, "until [ -e /tmp/end ]; do sleep 0.2; done; echo farewell; exit 9"]`
	staticPod   = `apiVersion: v1
kind: Pod
metadata: {name: static}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 1
  containers: [{name: main, image: %s, command: [sleep, "86400"]}]
`
)

var oldPods = map[string]string{
	"web": "containers: [{name: main, image: NGINX, ports: [{containerPort: 80, hostPort: 18081}]}]",
	// It soon writes more than kubelet lets a log hold, so kubelet also tries to rotate it.
	"counter": `containers: [{name: main, image: BUSYBOX, command: [sh, -c, "seq 2000; i=2000; until [ -e /tmp/end ]; do echo $((i += 1)); sleep 0.05; done; echo end; sleep 86400"]}]`,
	"sidecar": `
initContainers:
- {name: setup, image: BUSYBOX, command: ["true"]}
- {name: helper, image: BUSYBOX, restartPolicy: Always, command: [sleep, "86400"]}
containers: [{name: main, image: BUSYBOX, command: [sleep, "86400"], resources: {limits: {memory: 64Mi, cpu: 200m}, requests: {memory: 32Mi, cpu: 10m}}}]`,
	"shared-pid": `
shareProcessNamespace: true
dnsConfig: {searches: [adopted.example]}
containers: [{name: main, image: BUSYBOX, ` + restartable + `}, {name: other, image: BUSYBOX, command: [sleep, "54321"]}]`,
	"node-network": "hostNetwork: true\ncontainers: [{name: main, image: BUSYBOX, " + restartable + "}]",
}

// testAdoption moves a kubelet with running pods from cri-dockerd to criserver.
func testAdoption(t *testing.T, plane *controlPlane) {
	testbed.OnlyOn(t, testbed.Docker, "cri-dockerd's pods run on Docker")
	c := plane.use(t)
	for _, image := range []string{testbed.PauseImage, testbed.BusyboxImage, testbed.NginxImage} {
		c.Pull(image)
	}
	c.Crictl("rmp", "--all", "--force") // The last kubelet had not collected them all.
	c.Server.Stop()
	old := dockershim.Start(t, c.Node)
	manifests, endpoint := t.TempDir(), filepath.Join(t.TempDir(), "cri.sock")
	manifest := filepath.Join(manifests, "static.yaml")
	require.NoError(t, os.WriteFile(manifest, fmt.Appendf(nil, staticPod, testbed.BusyboxImage), 0o600))
	require.NoError(t, os.Symlink(old.Socket, endpoint))
	kubelet := plane.StartKubelet(t, fmt.Sprintf(kubeletConfig, pace().nodeStatusEvery)+"staticPodPath: "+manifests, "--container-runtime-endpoint=unix://"+endpoint)

	before := c.runOldPods()
	crashes := firstStatus(c.waitPod("crashing", "crash twice", func(pod *corev1.Pod) bool { return firstStatus(pod).RestartCount >= 1 })).RestartCount
	c.waitBody(adoptedURL, "hello")
	stopClient := c.keepFetching(adoptedURL)
	processes := c.dockerProcesses()

	kubelet.Stop()
	old.Stop()
	c.Server.Reconfigure("--adopt-pods")
	require.NoError(t, os.Remove(endpoint))
	require.NoError(t, os.Symlink(c.Socket, endpoint))
	kubelet.Start()

	// kubelet has worked on every pod through criserver by the time that it has restarted this one again.
	c.waitPod("crashing", "crash again with its own code", func(pod *corev1.Pod) bool {
		last := firstStatus(pod).LastTerminationState.Terminated
		return firstStatus(pod).RestartCount > crashes+1 && last != nil && last.ExitCode == 3
	})
	c.waitBody(apiServer+podsPath+"crashing/log?previous=true", "crash\n")
	for _, pod := range before {
		assert.Equal(t, identityOf(pod), identityOf(c.waitPod(pod.Name, "be ready", isReady)), pod.Name)
	}
	assert.Equal(t, processes, c.dockerProcesses(), "nothing else was started or stopped")
	stopClient()

	c.assertCountIsWhole("counter")
	c.assertRestartsInPlace("shared-pid", "cat /etc/resolv.conf /proc/1/comm; hostname -i; pgrep -f '^sleep 54321'", "search adopted.example")
	c.assertRestartsInPlace("node-network", "hostname; readlink /proc/self/ns/net", c.MustRun("readlink", "/proc/self/ns/net"))
	c.kubectl("patch", "pod", "sidecar", "--subresource=resize", "--patch", `{"spec": {"containers": [{"name": "main", "resources": {"limits": {"memory": "128Mi"}}}]}}`)
	resized := c.waitPod("sidecar", "be resized", func(pod *corev1.Pod) bool {
		resources := firstStatus(pod).Resources
		return resources != nil && resources.Limits.Memory().String() == "128Mi"
	})
	assert.Equal(t, []string{"134217728", "20000"}, c.cgroupLimits("sidecar"))
	assert.Zero(t, firstStatus(resized).RestartCount)

	require.NoError(t, os.Remove(manifest))
	c.kubectl("delete", "pods", "--all", "--grace-period=1")
	testbed.Eventually(t, "the pods to be freed", func() error {
		if left := slices.Concat(c.dockerProcesses(), inventory.Leases(), inventory.HostPortRules(c.Node)); len(left) > 0 {
			return fmt.Errorf("these are left: %v", left)
		}
		return nil
	})
}

// runOldPods returns the pods that are to stay as they are, once they are ready. The pod "crashing" is not among them.
func (c *cluster) runOldPods() (pods []*corev1.Pod) {
	c.createPod("crashing", `containers: [{name: main, image: BUSYBOX, command: [sh, -c, "echo crash; exit 3"]}]`)
	for name, spec := range oldPods {
		c.createPod(name, spec)
	}
	for name := range oldPods {
		pods = append(pods, c.waitPod(name, "be ready", isReady))
	}
	return append(pods, c.waitPod("static-"+nodeName, "be ready", isReady))
}

// identityOf is what would differ in a pod's status if kubelet had seen any change.
func identityOf(pod *corev1.Pod) []string {
	identity := []string{fmt.Sprint(pod.Status.PodIPs)}
	for _, s := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		identity = append(identity, fmt.Sprint(s.Name, s.ContainerID, s.Image, s.ImageID, s.RestartCount, s.State.String()))
	}
	return identity
}

// dockerProcesses lists the running containers, but for the one that crashes.
func (c *cluster) dockerProcesses() []string {
	lines := strings.FieldsFunc(c.Docker("ps", "--format={{.Names}} {{.ID}}"), func(r rune) bool { return r == '\n' })
	return slices.Sorted(slices.Values(slices.DeleteFunc(lines, func(line string) bool { return strings.HasPrefix(line, "k8s_main_crashing_") })))
}

// keepFetching asks for a URL over new connections, and fails the test if any request fails.
func (c *cluster) keepFetching(url string) (stop func()) {
	stopped := make(chan struct{})
	var client sync.WaitGroup
	client.Go(func() {
		for requests := 1; ; requests++ {
			if _, err := c.plane.Fetch(context.Background(), url); !assert.NoError(c.t, err, "request %d", requests) {
				return
			}
			select {
			case <-stopped:
				c.t.Logf("all %d requests to the host port were answered", requests)
				return
			case <-time.After(20 * time.Millisecond):
			}
		}
	})
	stop = sync.OnceFunc(func() {
		close(stopped)
		client.Wait()
	})
	c.t.Cleanup(stop)
	return stop
}

func (c *cluster) assertCountIsWhole(pod string) {
	c.sh(pod, "touch /tmp/end")
	var log []byte
	// kubelet renames the link for a moment, each time that it tries to rotate the log.
	testbed.Eventually(c.t, "the end of the count", func() (err error) {
		if log, err = c.plane.Fetch(context.Background(), apiServer+podsPath+pod+"/log"); err == nil && !strings.HasSuffix(string(log), "end\n") {
			return fmt.Errorf("the log ends with %q", log[max(len(log)-50, 0):])
		}
		return err
	})
	lines := strings.Fields(strings.TrimSuffix(string(log), "end\n"))
	require.Greater(c.t, len(lines), 2000)
	for i, line := range lines {
		require.Equal(c.t, strconv.Itoa(i+1), line)
	}
}

// assertRestartsInPlace ends a pod's first container, and compares what a script shows in it and in the next one.
func (c *cluster) assertRestartsInPlace(pod, script, shows string) {
	before := c.sh(pod, script)
	require.Contains(c.t, before, shows)
	c.Run("kubectl", "exec", pod, "--", "touch", "/tmp/end") // The container may end before this does.
	after := c.waitPod(pod, "restart", func(pod *corev1.Pod) bool { return firstStatus(pod).RestartCount == 1 && firstStatus(pod).Ready })
	assert.EqualValues(c.t, 9, firstStatus(after).LastTerminationState.Terminated.ExitCode)
	assert.Equal(c.t, "farewell", c.kubectl("logs", "--previous", "--container=main", pod))
	assert.Equal(c.t, before, c.sh(pod, script))
}
