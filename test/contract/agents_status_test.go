package contract

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// agentView is what agents read of a verbose status, under the names of containerd's CRI plugin.
type agentView struct {
	PID    int `json:"pid"`
	Config struct {
		Image         struct{ Image string }
		Command, Args []string
		Envs          []struct{ Key, Value string }
		Mounts        []*runtimeapi.Mount
		Linux         struct {
			Resources       *runtimeapi.LinuxContainerResources
			SecurityContext struct{ Privileged bool } `json:"security_context"`
		}
	}
	RuntimeType, Snapshotter string
	RuntimeSpec              specs.Spec
	CNIResult                *struct {
		Interfaces map[string]struct {
			IPConfigs    []struct{ IP, Gateway string }
			Mac, Sandbox string
		}
		Routes json.RawMessage
	}

	ConfigIsPartial, RuntimeSpecIsPartial bool
	DaemonError                           string
}

// agentViewOf describes a pod or a container, once a busy daemon has answered in time.
func agentViewOf[T *testbed.Pod | *testbed.Container](t *testing.T, client *testbed.Client, object T) (view agentView) {
	t.Helper()
	testbed.Eventually(t, "the daemon's part of the status", func() error {
		var info map[string]string
		switch object := any(object).(type) {
		case *testbed.Pod:
			response, err := client.Runtime.PodSandboxStatus(t.Context(), &runtimeapi.PodSandboxStatusRequest{PodSandboxId: object.ID, Verbose: true})
			require.NoError(t, err)
			info = response.GetInfo()
		case *testbed.Container:
			response, err := client.Runtime.ContainerStatus(t.Context(), &runtimeapi.ContainerStatusRequest{ContainerId: object.ID, Verbose: true})
			require.NoError(t, err)
			info = response.GetInfo()
		}
		view = agentView{}
		require.NoError(t, json.Unmarshal([]byte(info["info"]), &view))
		if view.DaemonError != "" {
			return errors.New(view.DaemonError)
		}
		return nil
	})
	return view
}

func (v agentView) networkNamespace() string {
	for _, namespace := range v.RuntimeSpec.Linux.Namespaces {
		if namespace.Type == specs.NetworkNamespace {
			return namespace.Path
		}
	}
	return ""
}

const (
	watchedSecret = "hunter2"
	watchedMemory = 64 << 20
)

var privilegedPod = withPodSecurity(&sandboxSecurity{Privileged: true})

// watched has all that a security agent asks about, and a secret in both its environment and its arguments.
func watched(volume string, privileged bool) testbed.ContainerOption {
	return func(config *runtimeapi.ContainerConfig) {
		config.Command, config.Args = []string{"sh", "-c"}, []string{"exec sleep 86400 # " + watchedSecret}
		config.Envs = []*runtimeapi.KeyValue{{Key: "PASSWORD", Value: []byte("a=" + watchedSecret)}}
		config.Mounts = []*runtimeapi.Mount{{HostPath: volume, ContainerPath: "/data", Readonly: true}}
		config.Linux.Resources.MemoryLimitInBytes = watchedMemory
		config.Linux.SecurityContext.Privileged, config.Linux.SecurityContext.RunAsUser = privileged, int64Value(1234)
	}
}

// assertWatched holds for containerd's CRI plugin too.
func assertWatched(t *testing.T, client *testbed.Client, c *testbed.Container, memory int64) agentView {
	t.Helper()
	view, asked := agentViewOf(t, client, c), c.Config
	assert.Equal(t, asked.GetLinux().GetSecurityContext().GetPrivileged(), view.Config.Linux.SecurityContext.Privileged)
	assert.Equal(t, asked.GetImage().GetImage(), view.Config.Image.Image)
	assert.Equal(t, asked.GetCommand(), view.Config.Command)
	assert.Equal(t, asked.GetArgs(), view.Config.Args)
	assert.Contains(t, view.Config.Envs, struct{ Key, Value string }{"PASSWORD", "a=" + watchedSecret})
	require.Len(t, view.Config.Mounts, 1)
	assertSameMessage(t, asked.GetMounts()[0], view.Config.Mounts[0])
	assert.Equal(t, memory, view.Config.Linux.Resources.GetMemoryLimitInBytes())
	assert.Equal(t, "io.containerd.runc.v2", view.RuntimeType)
	assert.Contains(t, view.Snapshotter, "overlay")

	spec := view.RuntimeSpec
	assert.Equal(t, slices.Concat(asked.GetCommand(), asked.GetArgs()), spec.Process.Args)
	assert.EqualValues(t, 1234, spec.Process.User.UID)
	assert.Equal(t, view.Config.Linux.SecurityContext.Privileged, slices.Contains(spec.Process.Capabilities.Bounding, "CAP_SYS_ADMIN"))
	assert.Equal(t, memory, *spec.Linux.Resources.Memory.Limit)
	assert.Contains(t, spec.Linux.CgroupsPath, c.ID)
	assert.True(t, slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool {
		return m.Destination == "/data" && m.Source == asked.GetMounts()[0].GetHostPath() && slices.Contains(m.Options, "ro")
	}), "%+v", spec.Mounts)
	return view
}

// assertWatchedPod holds for containerd's CRI plugin too. The container is one of the pod's, and runs.
func assertWatchedPod(t *testing.T, client *testbed.Client, c *testbed.Container) agentView {
	t.Helper()
	view, pid := agentViewOf(t, client, c.Pod), agentViewOf(t, client, c).PID
	assert.True(t, view.Config.Linux.SecurityContext.Privileged)
	assert.Equal(t, "io.containerd.runc.v2", view.RuntimeType)
	assert.Contains(t, view.Snapshotter, "overlay")
	assert.Equal(t, namespaceLink(t, pid, "net"), namespaceLink(t, view.PID, "net"))
	pinned, err := os.Stat(view.networkNamespace())
	require.NoError(t, err)
	actual, err := os.Stat(procPath(pid, "ns/net"))
	require.NoError(t, err)
	assert.True(t, os.SameFile(pinned, actual))

	require.NotNil(t, view.CNIResult)
	link := view.CNIResult.Interfaces["eth0"]
	require.NotEmpty(t, link.IPConfigs)
	assert.Equal(t, c.Pod.IP(), link.IPConfigs[0].IP)
	assert.Equal(t, view.networkNamespace(), link.Sandbox)
	assert.Equal(t, strings.TrimSpace(c.Sh("cat /sys/class/net/eth0/address")), link.Mac)
	return view
}

func assertRecordsLack(t *testing.T, root, secret string) {
	t.Helper()
	files, err := filepath.Glob(root + "/containers/*/*")
	require.NoError(t, err)
	require.NotEmpty(t, files)
	for _, path := range files {
		if file, err := os.Stat(path); err == nil && file.Mode().IsRegular() {
			assert.NotContains(t, trimmedFile(t, path), secret, path)
		}
	}
}

func TestAgentsSeeAContainerThroughoutItsLife(t *testing.T) {
	n := testbed.Use(t)
	pod := n.RunPod(privilegedPod)
	privileged, plain := pod.Create(watched(t.TempDir(), true)), pod.Start(watched(t.TempDir(), false))
	// Falco asks as soon as a container is created.
	created := assertWatched(t, n.Client, privileged, watchedMemory)
	privileged.Start()
	running := assertWatched(t, n.Client, privileged, watchedMemory)
	assert.Equal(t, testbed.IsDocker(), created.RuntimeSpecIsPartial)
	assert.False(t, running.RuntimeSpecIsPartial || running.ConfigIsPartial)
	assert.Equal(t, running.RuntimeSpec.Linux.CgroupsPath, created.RuntimeSpec.Linux.CgroupsPath)
	assert.ElementsMatch(t, running.RuntimeSpec.Process.Capabilities.Bounding, created.RuntimeSpec.Process.Capabilities.Bounding)

	_, err := n.Runtime.UpdateContainerResources(t.Context(), &runtimeapi.UpdateContainerResourcesRequest{
		ContainerId: plain.ID, Linux: &runtimeapi.LinuxContainerResources{MemoryLimitInBytes: watchedMemory / 2},
	})
	require.NoError(t, err)
	privileged.Stop(0)
	assertRecordsLack(t, n.Server.Root, watchedSecret)

	n.Server.Restart()
	assertWatched(t, n.Client, privileged, watchedMemory)
	assertWatched(t, n.Client, plain, watchedMemory/2)
	assertWatchedPod(t, n.Client, plain)
	assert.Equal(t, testbed.PauseImage, n.Crictl("info", "--output", "go-template", "--template", "{{.config.sandboxImage}}"))

	// A record that is rebuilt from labels, like that of an earlier release, lacks the security context.
	n.Server.Stop()
	records, err := filepath.Glob(n.Server.Root + "/containers/*/record")
	require.NoError(t, err)
	for _, record := range records {
		require.NoError(t, os.WriteFile(record, nil, 0o600))
	}
	n.Server.Start()
	for _, c := range []*testbed.Container{privileged, plain} {
		view := agentViewOf(t, n.Client, c)
		assert.True(t, view.ConfigIsPartial)
		assert.Equal(t, c == privileged, view.Config.Linux.SecurityContext.Privileged)
		for label := range c.Status().GetLabels() {
			assert.NotContains(t, label, "annotation.")
		}
	}
}

func TestAgentsSeeAPodThatHasNoPauseContainer(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "on Docker every pod has a pause container")
	testbed.SameOnEveryStack(t)
	server := testbed.Use(t).NewServer("--pause=minimal")
	pod := server.RunPod(privilegedPod)
	assert.Zero(t, agentViewOf(t, server.Client, pod).PID)
	c := pod.Start()
	view := assertWatchedPod(t, server.Client, c)
	assert.Equal(t, agentViewOf(t, server.Client, c).PID, view.PID)
	assert.True(t, view.RuntimeSpecIsPartial)

	pod.Stop()
	view = agentViewOf(t, server.Client, pod)
	assert.Zero(t, view.PID)
	assert.Nil(t, view.CNIResult, "the address is no longer the pod's")
}

func TestAnnotationsAreLabelsInDockerOnly(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := useInParallel(t)
	annotations := map[string]string{"co.elastic.logs/module": "nginx", "io.criserver.owner": "/elsewhere"}
	forged := map[string]string{"annotation.forged": "yes"}
	pod := n.RunPod(testbed.PodPID(runtimeapi.NamespaceMode_POD), withPodConfig(&runtimeapi.PodSandboxConfig{Annotations: annotations, Labels: forged}))
	c := pod.Start(withConfig(&runtimeapi.ContainerConfig{Annotations: annotations}))

	for id, asked := range map[string]map[string]string{pod.ID: pod.Config.GetAnnotations(), c.ID: c.Config.GetAnnotations()} {
		labels, found := labelsInDaemon(t, n, id), map[string]string{}
		for label, value := range labels {
			if key, is := strings.CutPrefix(label, "annotation."); is {
				found[key] = value
			}
		}
		if !testbed.IsDocker() {
			asked = map[string]string{}
		}
		assert.Equal(t, asked, found)
		assert.Equal(t, n.Server.Root, labels["io.criserver.owner"])
	}
	assert.Equal(t, pod.Config.GetLabels(), pod.Status().GetLabels())
	assert.Equal(t, c.Config.GetLabels(), c.Status().GetLabels())
}
