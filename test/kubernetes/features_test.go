package kubernetes

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/criserver/criserver/test/testbed"
)

func testDebugContainer(c *cluster) {
	c.runPod("debug", "containers: ["+sleeper+"]")
	c.kubectl("debug", "debug", "--profile=general", "--image="+testbed.BusyboxImage, "--target=main", "--container=debugger",
		"--", "sh", "-c", "echo target: $(xargs -0 </proc/1/cmdline)")
	c.waitLog("debug", "debugger", "target: sleep 86400\n")
}

func testSharedProcesses(c *cluster) {
	const containers = "containers: [" + sleeper + `, {name: other, image: BUSYBOX, command: [sleep, "54321"]}]`
	c.createPod("separate", containers)
	c.runPod("shared", "shareProcessNamespace: true\n"+containers)
	c.waitPod("separate", "be ready", isReady)

	assert.Contains(c.t, c.sh("shared", "ps"), "sleep 54321")
	assert.Equal(c.t, "pause", c.sh("shared", "cat /proc/1/comm"))
	assert.NotContains(c.t, c.sh("separate", "ps"), "sleep 54321")
}

func testImageVolume(c *cluster) {
	image := c.Registry.Push("kubernetes/volume:1", testbed.ImageSpec{Scratch: true, Files: map[string]testbed.File{"/dir/file": {Content: "packed\n"}}})
	c.createPod("image-volume", fmt.Sprintf(`
volumes: [{name: data, image: {reference: %q}}]
containers:
- name: main
  image: BUSYBOX
  command: [sleep, "86400"]
  volumeMounts: [{name: data, mountPath: /whole}, {name: data, mountPath: /part, subPath: dir}]`, image.Ref))

	if c.DockerAPIBefore(48) {
		pod := c.waitPod("image-volume", "be refused", func(pod *corev1.Pod) bool {
			waiting := firstStatus(pod).State.Waiting
			return waiting != nil && waiting.Reason == "CreateContainerError"
		})
		assert.Regexp(c.t, `(?i)image.*(1\.48|28)`, firstStatus(pod).State.Waiting.Message, "the refusal names the version that would work")
		return
	}
	c.waitPod("image-volume", "be ready", isReady)
	assert.Equal(c.t, "packed\npacked", c.sh("image-volume", "cat /whole/dir/file /part/file"))
	assert.Contains(c.t, c.sh("image-volume", "! touch /whole/new 2>&1"), "Read-only file system")
}

func testRuntimeClass(c *cluster) {
	for _, handler := range []string{testbed.CrunHandler, "unknown"} {
		c.create(fmt.Sprintf("apiVersion: node.k8s.io/v1\nkind: RuntimeClass\nmetadata: {name: %[1]s}\nhandler: %[1]s", handler))
	}
	c.createPod("unknown-class", "runtimeClassName: unknown\ncontainers: ["+sleeper+"]")
	pod := c.runPod("crun", "runtimeClassName: crun\ncontainers: ["+sleeper+"]")

	// The shim notes the runtime binary in the container's bundle.
	_, id, _ := strings.Cut(firstStatus(pod).ContainerID, "://")
	notes, err := filepath.Glob("/run/containerd/io.containerd.runtime.v2.task/*/" + id + "/options.json")
	require.NoError(c.t, err)
	require.Len(c.t, notes, 1)
	options, err := os.ReadFile(notes[0])
	require.NoError(c.t, err)
	assert.Regexp(c.t, `"binary_name":"[^"]*crun`, string(options))

	refusal := regexp.MustCompile(`Failed to create pod sandbox.*"unknown"`)
	waitFor(c, "the unknown handler to be refused", "/api/v1/events?fieldSelector=involvedObject.name=unknown-class", func(events *corev1.EventList) error {
		for _, event := range events.Items {
			if refusal.MatchString(event.Message) {
				return nil
			}
		}
		return fmt.Errorf("the events are %v", events.Items)
	})
}

func testHostPort(c *cluster) {
	const url = "http://" + nodeIP + ":18080"
	c.runPod("host-port", "containers: [{name: main, image: NGINX, ports: [{containerPort: 80, hostPort: 18080}]}]")
	c.waitBody(url, "hello")
	c.kubectl("delete", "pod", "host-port")
	_, err := c.plane.Fetch(context.Background(), url)
	assert.ErrorContains(c.t, err, "connection refused")
}

func testEventedPLEG(c *cluster) {
	// With events on, kubelet lists only every five minutes, which is longer than these waits.
	c.runPod("evented", `
restartPolicy: Never
containers: [{name: main, image: BUSYBOX, command: [sh, -c, "until [ -e /tmp/end ]; do sleep 1; done; sleep 1; exit 7"]}]`)
	c.sh("evented", "touch /tmp/end")
	end := firstStatus(c.waitPod("evented", "end", hasEnded)).State.Terminated
	require.NotNil(c.t, end)
	assert.EqualValues(c.t, 7, end.ExitCode)

	metrics := c.kubectl("get", "--raw", nodePath+"/proxy/metrics")
	metric := func(name string) string {
		return regexp.MustCompile(`(?m)^kubelet_evented_pleg_connection_` + name + ` .*`).FindString(metrics)
	}
	assert.Regexp(c.t, ` [1-9]`, metric("latency_seconds_count"), "kubelet received events")
	assert.Regexp(c.t, ` 0$`, metric("error_count"), "the stream never broke")
}
