package kubernetes

import (
	"errors"
	"fmt"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"github.com/criserver/criserver/test/testbed"
)

const mebibyte = 1 << 20

// worker burns some CPU, and then holds 16 MiB of memory and 8 MiB of writable layer.
const worker = `
containers:
- name: main
  image: BUSYBOX
  command: [sh, -c, "dd if=/dev/zero bs=1M count=100 | md5sum; dd if=/dev/zero of=/file bs=1M count=8; dd if=/dev/zero bs=16M count=1 | sleep 86400"]`

// podSummary is the part of kubelet's summary of a pod that comes from the runtime.
type podSummary struct {
	PodRef     struct{ Name string }
	Containers []struct {
		usage
		Rootfs struct{ UsedBytes, InodesUsed uint64 }
	}
	usage
	EphemeralStorage struct{ UsedBytes uint64 } `json:"ephemeral-storage"`
	Network          struct {
		Name             string
		RxBytes, TxBytes uint64
	}
}

type usage struct {
	CPU    struct{ UsageCoreNanoSeconds uint64 }
	Memory struct{ WorkingSetBytes uint64 }
}

func (c *cluster) waitSummary(pod string, check func(podSummary) error) {
	c.t.Helper()
	waitFor(c, "the summary of pod "+pod, nodePath+"/proxy/stats/summary", func(summary *struct{ Pods []podSummary }) error {
		for _, found := range summary.Pods {
			if found.PodRef.Name == pod {
				return check(found)
			}
		}
		return errors.New("it is not in the summary")
	})
}

func within(what string, value, low, high uint64) error {
	if value < low || value > high {
		return fmt.Errorf("%s is %d, not between %d and %d", what, value, low, high)
	}
	return nil
}

func checkWorker(pod podSummary) error {
	if len(pod.Containers) != 1 {
		return fmt.Errorf("it has %d containers", len(pod.Containers))
	}
	container := pod.Containers[0]
	return errors.Join(
		within("the container's CPU", container.CPU.UsageCoreNanoSeconds, 1e7, 60e9),
		within("the pod's CPU", pod.CPU.UsageCoreNanoSeconds, 1e7, 60e9),
		within("the container's working set", container.Memory.WorkingSetBytes, 16*mebibyte, 64*mebibyte),
		within("the pod's working set", pod.Memory.WorkingSetBytes, 16*mebibyte, 64*mebibyte),
		within("the writable layer", container.Rootfs.UsedBytes, 8*mebibyte, 9*mebibyte),
		within("the writable layer's inodes", container.Rootfs.InodesUsed, 1, 100),
		within("the pod's ephemeral storage", pod.EphemeralStorage.UsedBytes, 8*mebibyte, 9*mebibyte),
	)
}

func testSummary(c *cluster) {
	c.runPod("summary", worker)
	c.waitSummary("summary", checkWorker)
}

// testNetworkSummary's pod has a limit, which puts its pause container outside its cgroup.
func testNetworkSummary(c *cluster) {
	testbed.OnlyOn(c.t, testbed.Containerd, "kubelet's cAdvisor does not recognise Docker's containers")
	c.runPod("network-summary", "containers: [{name: main, image: BUSYBOX, command: [sleep, '86400'], resources: {limits: {memory: 64Mi}}}]")
	c.waitSummary("network-summary", func(pod podSummary) error {
		if pod.Network.Name != "eth0" {
			return fmt.Errorf("its interface is %q", pod.Network.Name)
		}
		return nil
	})
}

func testEviction(c *cluster) {
	c.createPod("eviction", `
terminationGracePeriodSeconds: 1
containers:
- name: main
  image: BUSYBOX
  command: [sh, -c, "dd if=/dev/zero of=/file bs=1M count=20; sleep 86400"]
  resources: {limits: {ephemeral-storage: 10Mi}}`)
	pod := c.waitPod("eviction", "be evicted", func(pod *corev1.Pod) bool { return pod.Status.Reason == "Evicted" })
	assert.Regexp(c.t, "ephemeral.* storage", pod.Status.Message)
}

func testStatsFromCRI(c *cluster) {
	image := c.Registry.Push("kubernetes/download:1", testbed.ImageSpec{
		Files: map[string]testbed.File{"/srv/index.html": {Content: string(make([]byte, mebibyte))}},
	})
	c.createPod("cri-stats", worker)
	web := c.runPod("cri-network", fmt.Sprintf("containers: [{name: main, image: %q, command: [httpd, -f, -h, /srv]}]", image.Ref))
	c.waitBody("http://"+web.Status.PodIP, "")

	c.waitSummary("cri-stats", checkWorker)
	c.waitSummary("cri-network", func(pod podSummary) error {
		if pod.Network.Name != "eth0" {
			return fmt.Errorf("its interface is %q", pod.Network.Name)
		}
		return errors.Join(
			within("bytes sent", pod.Network.TxBytes, mebibyte, 2*mebibyte),
			within("bytes received", pod.Network.RxBytes, 1, mebibyte),
		)
	})
}
