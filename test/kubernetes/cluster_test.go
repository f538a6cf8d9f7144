package kubernetes

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/criserver/criserver/test/testbed"
)

const podsPath = "/api/v1/namespaces/default/pods/"

// sleeper is a container that does nothing, as an entry of a pod's containers.
const sleeper = `{name: main, image: BUSYBOX, command: [sleep, "86400"]}`

// cluster is one test's handle on the cluster.
type cluster struct {
	*testbed.Node
	t     *testing.T
	plane *controlPlane
}

func (p *controlPlane) use(t *testing.T) *cluster {
	return &cluster{Node: testbed.Use(t), t: t, plane: p}
}

func (c *cluster) kubectl(args ...string) string {
	c.t.Helper()
	return c.MustRun("kubectl", args...)
}

// sh runs a script in the pod's first container.
func (c *cluster) sh(pod, script string) string {
	c.t.Helper()
	return c.kubectl("exec", "--quiet", pod, "--", "sh", "-c", script)
}

func (c *cluster) create(manifest string) {
	c.t.Helper()
	file := filepath.Join(c.t.TempDir(), "manifest.yaml")
	require.NoError(c.t, os.WriteFile(file, []byte(manifest), 0o600))
	c.kubectl("create", "--validate=false", "--filename", file)
}

// createPod creates a pod from the YAML of its spec, in which BUSYBOX and NGINX stand for those images.
// The pod is deleted when the test ends.
func (c *cluster) createPod(name, spec string) {
	c.t.Helper()
	spec = fmt.Sprintf("\nnodeName: %s\ndnsPolicy: Default\nenableServiceLinks: false\n%s", nodeName, spec)
	spec = strings.NewReplacer("BUSYBOX", testbed.BusyboxImage, "NGINX", testbed.NginxImage, "\n", "\n  ").Replace(spec)
	c.create(fmt.Sprintf("apiVersion: v1\nkind: Pod\nmetadata: {name: %s}\nspec:%s", name, spec))
	c.t.Cleanup(func() {
		if c.t.Failed() {
			c.t.Log(c.Run("kubectl", "events", "--for=pod/"+name).Stdout)
		}
		c.kubectl("delete", "pod", name, "--ignore-not-found", "--grace-period=1")
	})
}

// runPod creates a pod and waits until it is ready.
func (c *cluster) runPod(name, spec string) *corev1.Pod {
	c.t.Helper()
	c.createPod(name, spec)
	return c.waitPod(name, "be ready", isReady)
}

func (c *cluster) waitPod(name, what string, accept func(*corev1.Pod) bool) *corev1.Pod {
	c.t.Helper()
	return waitFor(c, "pod "+name+" to "+what, podsPath+name, func(pod *corev1.Pod) error {
		if accept(pod) {
			return nil
		}
		status, _ := json.Marshal(pod.Status)
		return fmt.Errorf("its status is %s", status)
	})
}

func isReady(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(condition corev1.PodCondition) bool {
		return condition.Type == corev1.PodReady && condition.Status == corev1.ConditionTrue
	})
}

func hasEnded(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// firstStatus is the status of the pod's first container, by name, or an empty one.
func firstStatus(pod *corev1.Pod) corev1.ContainerStatus {
	if len(pod.Status.ContainerStatuses) == 0 {
		return corev1.ContainerStatus{}
	}
	return pod.Status.ContainerStatuses[0]
}

// waitBody waits until a URL gives a body that contains the text.
func (c *cluster) waitBody(url, text string) {
	c.t.Helper()
	testbed.Eventually(c.t, fmt.Sprintf("%q from %s", text, url), func() error {
		body, err := c.plane.Fetch(context.Background(), url)
		if err == nil && !strings.Contains(string(body), text) {
			return fmt.Errorf("it gives %.500q", body)
		}
		return err
	})
}

func (c *cluster) waitLog(pod, container, text string) {
	c.t.Helper()
	c.waitBody(apiServer+podsPath+pod+"/log?container="+container, text)
}

// cgroupLimits reads the memory limit and CPU quota that the pod's first container sees.
func (c *cluster) cgroupLimits(pod string) []string {
	c.t.Helper()
	if testbed.CgroupV2() {
		return strings.Fields(c.sh(pod, "cd /sys/fs/cgroup; cat memory.max; cut -d' ' -f1 cpu.max"))
	}
	return strings.Fields(c.sh(pod, "cd /sys/fs/cgroup; cat memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us"))
}
