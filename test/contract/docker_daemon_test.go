package contract

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/docker/docker/api/types/container"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// onDockerNode runs a test of Docker's own objects or settings, which a containerd node does not have.
func onDockerNode(t *testing.T, test func(n *testbed.Node)) {
	t.Helper()
	testbed.OnlyOn(t, testbed.Docker, "the test is about Docker's own objects or settings")
	test(testbed.Use(t))
}

func dockerInspected(t *testing.T, n *testbed.Node, id string) container.InspectResponse {
	t.Helper()
	var inspected []container.InspectResponse
	require.NoError(t, json.Unmarshal([]byte(n.Docker("inspect", id)), &inspected))
	require.Len(t, inspected, 1)
	return inspected[0]
}

func dockerPauseName(pod *runtimeapi.PodSandboxMetadata) string {
	return fmt.Sprintf("k8s_POD_%s_%s_%s_%d", pod.GetName(), pod.GetNamespace(), pod.GetUid(), pod.GetAttempt())
}

func TestDockerShowsPodsAsAgentsExpect(t *testing.T) {
	onDockerNode(t, func(n *testbed.Node) {
		pod := n.RunPod()
		c := pod.Start()
		meta := pod.Config.GetMetadata()

		pause := dockerInspected(t, n, pod.ID)
		assert.Equal(t, "/"+dockerPauseName(meta), pause.Name)
		assert.Equal(t, "podsandbox", pause.Config.Labels["io.kubernetes.docker.type"])
		assert.Equal(t, "POD", pause.Config.Labels["io.kubernetes.container.name"])
		assert.True(t, pause.Config.NetworkDisabled)

		workload := dockerInspected(t, n, c.ID)
		assert.Equal(t, fmt.Sprintf("/k8s_%s_%s_%s_%s_0", c.Config.GetMetadata().GetName(), meta.GetName(), meta.GetNamespace(), meta.GetUid()), workload.Name)
		assert.Equal(t, "container", workload.Config.Labels["io.kubernetes.docker.type"])
		assert.Equal(t, pod.ID, workload.Config.Labels["io.kubernetes.sandbox.id"])
		assert.Equal(t, c.LogPath(), workload.Config.Labels["io.kubernetes.container.logpath"])

		shim := func(pid int) string { return n.MustRun("grep", "PPid", fmt.Sprintf("/proc/%d/status", pid)) }
		assert.Equal(t, testbed.IsLatest(), shim(pause.State.Pid) == shim(workload.State.Pid), "a pod has one shim from Docker 24 on")
		assert.Empty(t, n.Docker("ps", "-aq", "--filter", "label=io.criserver.role=scratch"))
	})
}

func TestDockerLeavesAStrangerItsName(t *testing.T) {
	onDockerNode(t, func(n *testbed.Node) {
		config := n.PodConfig()
		name := dockerPauseName(config.GetMetadata())
		stranger := n.Docker("create", "--name", name, n.Pull(testbed.BusyboxImage))
		defer n.Docker("rm", stranger)

		pod, err := n.TryRunPod(config, "")
		require.NoError(t, err)
		assert.True(t, strings.HasPrefix(dockerInspected(t, n, pod.ID).Name, "/"+name+"_"))
		pod.Remove()
		assert.Equal(t, "/"+name, dockerInspected(t, n, stranger).Name)
	})
}

func TestDockerDefaultsDoNotReachPods(t *testing.T) {
	onDockerNode(t, func(n *testbed.Node) {
		n.Daemon.Reconfigure(testbed.DaemonConfig{Settings: map[string]json.RawMessage{
			"init":              json.RawMessage(`true`),
			"no-new-privileges": json.RawMessage(`true`),
			"log-opts": json.RawMessage(`{"max-size": "1k", "max-file": "2", "compress": "true", "env": "SECRET",
				"mode": "non-blocking", "max-buffer-size": "1k"}`),
		}})
		c := n.RunPod().Start(testbed.Shell(`echo pid $$; grep NoNewPrivs /proc/self/status; seq 20000`), func(c *runtimeapi.ContainerConfig) {
			c.Envs = []*runtimeapi.KeyValue{{Key: "SECRET", Value: []byte("hunter2")}}
		})
		c.WaitExit()
		stdout, _ := c.Output()
		lines := strings.Split(strings.TrimSpace(stdout), "\n")
		require.Len(t, lines, 20002)
		assert.Equal(t, []string{"pid 1", "NoNewPrivs:\t0"}, lines[:2])
		spool, err := os.ReadFile(dockerInspected(t, n, c.ID).LogPath)
		require.NoError(t, err)
		assert.NotContains(t, string(spool), "hunter2")
	})
}

func TestDockerAddsNothingFromTheImage(t *testing.T) {
	onDockerNode(t, func(n *testbed.Node) {
		var config testbed.ImageConfig
		require.NoError(t, json.Unmarshal([]byte(`{"Entrypoint": ["echo", "entrypoint"], "Cmd": ["cmd"],
			"Volumes": {"/data": {}}, "Healthcheck": {"Test": ["CMD", "false"]}}`), &config))
		image := n.Registry.Push("docker-opinions:1", testbed.ImageSpec{Config: config})
		volumes := n.Docker("volume", "ls", "-q")

		c := n.RunPod().Start(testbed.Image(image.Ref), testbed.Command("echo", "mine"))
		c.WaitExit()
		stdout, _ := c.Output()
		assert.Equal(t, "mine\n", stdout)
		assert.Nil(t, dockerInspected(t, n, c.ID).State.Health)
		c.Remove()
		assert.Equal(t, volumes, n.Docker("volume", "ls", "-q"))
	})
}

func TestDockerPausedContainerCanBeStopped(t *testing.T) {
	onDockerNode(t, func(n *testbed.Node) {
		c := n.RunPod().Start()
		n.Docker("pause", c.ID)
		c.Stop(0)
		assert.EqualValues(t, 137, c.Status().GetExitCode())
	})
}
