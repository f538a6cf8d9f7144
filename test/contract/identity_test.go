package contract

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func labelsInDaemon(t *testing.T, n *testbed.Node, id string) map[string]string {
	t.Helper()
	var record struct{ Labels map[string]string }
	if testbed.IsDocker() {
		require.NoError(t, json.Unmarshal([]byte(n.Docker("inspect", "--format", "{{json .Config}}", id)), &record))
	} else {
		require.NoError(t, json.Unmarshal([]byte(n.Ctr("containers", "info", id)), &record))
	}
	return record.Labels
}

func TestIdentityOfTheRuntime(t *testing.T) {
	n := useInParallel(t)
	version, err := n.Runtime.Version(t.Context(), &runtimeapi.VersionRequest{Version: "v1"})
	require.NoError(t, err)
	assert.Equal(t, testbed.Backend(), version.GetRuntimeName())
	assert.Equal(t, "v1", version.GetRuntimeApiVersion())
	assert.Equal(t, "0.1.0", version.GetVersion())
	assert.Regexp(t, `^v?\d+\.\d+\.\d+`, version.GetRuntimeVersion())
	daemon := map[string]string{testbed.Docker: "dockerd", testbed.Containerd: "containerd"}[testbed.Backend()]
	assert.Contains(t, n.MustRun(daemon, "--version"), version.GetRuntimeVersion())
}

func TestIdentityOfAContainerInTheDaemon(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod(testbed.PodPID(runtimeapi.NamespaceMode_POD))
	c := pod.Start(withConfig(&runtimeapi.ContainerConfig{Metadata: &runtimeapi.ContainerMetadata{Attempt: 4}}))
	assert.Regexp(t, `^[0-9a-f]{64}$`, c.ID)
	assert.ElementsMatch(t, []string{pod.ID, c.ID}, containersInDaemon(n, pod.Config))
	assert.Subset(t, labelsInDaemon(t, n, c.ID), c.Config.GetLabels())
	assert.Subset(t, labelsInDaemon(t, n, pod.ID), pod.Config.GetLabels())

	// cAdvisor and other agents find a container by its ID in the cgroup's name.
	parent := pod.Config.GetLinux().GetCgroupParent()
	for id, pid := range map[string]int{c.ID: mainProcess(t, n, c), pod.ID: verbosePod(t, pod, n.Client).PID} {
		want := parent + "/" + id
		if testbed.SystemdCgroups() {
			want = fmt.Sprintf("%s/%s-%s.scope", parent, map[string]string{testbed.Docker: "docker", testbed.Containerd: "cri-containerd"}[testbed.Backend()], id)
		}
		assert.Equal(t, want, controllerPath(t, pid, "memory"))
	}

	if testbed.IsDocker() {
		suffix := fmt.Sprintf("_%s_default_%s_", pod.Config.GetMetadata().GetName(), pod.Config.GetMetadata().GetUid())
		assert.Equal(t, "/k8s_container-1"+suffix+"4\n/k8s_POD"+suffix+"0", n.Docker("inspect", "--format", "{{.Name}}", c.ID, pod.ID))
	}
}

func TestIdentityKeepsAnyTextAcrossARestart(t *testing.T) {
	n := testbed.Use(t)
	labels := map[string]string{
		"empty": "", "with space=,": "\"ü\"\n", "long": strings.Repeat("x", 10_000),
		"io.criserver.owner": "someone else", "io.criserver.role": "scratch", "io.kubernetes.docker.type": "podsandbox",
	}
	pod := n.RunPod(withPodConfig(&runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Name: "a_b c/ü" + strings.Repeat("n", 240), Namespace: "x_y:z"}, Labels: labels, Annotations: labels,
	}))
	// Docker's rules for names make these two the same.
	var containers []*testbed.Container
	for _, name := range []string{"one two", "one/two"} {
		containers = append(containers, pod.Start(withConfig(&runtimeapi.ContainerConfig{Metadata: &runtimeapi.ContainerMetadata{Name: name}, Annotations: labels})))
	}
	podBefore, before := pod.Status(), containers[0].Status()

	n.Server.Restart()
	assertSameMessage(t, podBefore, pod.Status())
	assertSameMessage(t, before, containers[0].Status())
	assertSameMessage(t, pod.Config.GetMetadata(), pod.Status().GetMetadata())
	assert.Equal(t, pod.Config.GetLabels(), pod.Status().GetLabels())
	for _, c := range containers {
		assertSameMessage(t, c.Config.GetMetadata(), c.Status().GetMetadata())
		assert.Equal(t, c.Config.GetLabels(), c.Status().GetLabels())
		assert.Equal(t, c.Config.GetAnnotations(), c.Status().GetAnnotations())
		assert.Equal(t, "alive\n", c.Sh("echo alive"))
	}
}

func TestIdentityByPrefix(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := useInParallel(t)
	const digits = 13 // as crictl prints
	pod := n.RunPod()
	shortPod := n.AdoptPod(pod.ID[:digits], pod.Config)
	assert.Equal(t, pod.ID, shortPod.Status().GetId())

	c := shortPod.Create()
	short := pod.AdoptContainer(c.ID[:digits], c.Config)
	short.Start()
	assert.Equal(t, c.ID, short.Status().GetId())
	assert.Equal(t, "here\n", short.Sh("echo here"))
	assert.Equal(t, []string{pod.ID}, listedPodIDs(t, n.Client, &runtimeapi.PodSandboxFilter{Id: shortPod.ID}))
	assert.Equal(t, []string{c.ID}, listedContainerIDs(t, n.Client, &runtimeapi.ContainerFilter{Id: short.ID, PodSandboxId: shortPod.ID}))
	assert.Equal(t, pod.ID, verboseContainer(t, short, n.Client).SandboxID)
	short.Stop(0)
	assert.Equal(t, runtimeapi.ContainerState_CONTAINER_EXITED, c.Status().GetState())
	short.Remove()
	assert.Empty(t, listedContainerIDs(t, n.Client, &runtimeapi.ContainerFilter{PodSandboxId: pod.ID}))

	// Of 17 IDs, two begin with the same digit.
	seen, ambiguous := map[string]bool{}, ""
	for ambiguous == "" {
		first := pod.Create().ID[:1]
		if seen[first] {
			ambiguous = first
		}
		seen[first] = true
	}
	before := listedContainerIDs(t, n.Client, &runtimeapi.ContainerFilter{PodSandboxId: pod.ID})
	_, err := n.Runtime.RemoveContainer(t.Context(), &runtimeapi.RemoveContainerRequest{ContainerId: ambiguous})
	assertRefusal(t, err, codes.InvalidArgument, ambiguous)
	assert.ElementsMatch(t, before, listedContainerIDs(t, n.Client, &runtimeapi.ContainerFilter{PodSandboxId: pod.ID}))

	shortPod.Stop()
	assert.Equal(t, runtimeapi.PodSandboxState_SANDBOX_NOTREADY, pod.Status().GetState())
	shortPod.Remove()
	assert.Empty(t, listedPodIDs(t, n.Client, &runtimeapi.PodSandboxFilter{Id: pod.ID}))
}

func TestIdentityInVerboseStatus(t *testing.T) {
	underBothPIDModes(t, func(t *testing.T, n *testbed.Node, mode runtimeapi.NamespaceMode) {
		pod := n.RunPod(testbed.PodPID(mode))
		c := pod.Start(testbed.Command("sleep", "24680"))
		var info, podInfo verboseInfo
		// A verbose status leaves out the part of a daemon that is slow to answer.
		testbed.Eventually(t, "the daemon's part of the status", func() error {
			info, podInfo = verboseContainer(t, c, n.Client), verbosePod(t, pod, n.Client)
			if failure := info.DaemonError + podInfo.DaemonError; failure != "" {
				return errors.New(failure)
			}
			return nil
		})

		assert.Contains(t, controllerPath(t, info.PID, "memory"), c.ID)
		assert.Equal(t, pod.ID, info.SandboxID)
		assert.Contains(t, string(info.RuntimeSpec)+string(info.Daemon), `"24680"`, "what the daemon was asked")
		assertSameMessage(t, pod.Config, podInfo.Config)
		assert.Equal(t, namespaceLink(t, info.PID, "net"), namespaceLink(t, podInfo.PID, "net"))
		for kind, path := range map[string]string{"net": podInfo.Namespaces.Net, "ipc": podInfo.Namespaces.IPC} {
			pinned, err := os.Stat(path)
			require.NoError(t, err)
			actual, err := os.Stat(procPath(info.PID, "ns/"+kind))
			require.NoError(t, err)
			assert.True(t, os.SameFile(pinned, actual), "%s is the container's namespace", path)
		}

		template := []string{"--output", "go-template", "--template"}
		assert.Equal(t, fmt.Sprint(info.PID), n.Crictl(append(append([]string{"inspect"}, template...), "{{.info.pid}}", c.ID)...))
		assert.Equal(t, podInfo.Namespaces.Net, n.Crictl(append(append([]string{"inspectp"}, template...), "{{.info.namespaces.net}}", pod.ID)...))
		assert.Equal(t, testbed.Backend(), n.Crictl(append(append([]string{"info"}, template...), "{{.criserver.backend}}")...))
		assert.Contains(t, n.Crictl("inspecti", testbed.BusyboxImage), `"imageSpec"`)

		c.Stop(0)
		assert.Zero(t, verboseContainer(t, c, n.Client).PID, "a PID that may be reused is not shown")
	})
}
