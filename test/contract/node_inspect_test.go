package contract

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// verboseInfo is what `crictl inspect` and `crictl inspectp` show beside the status.
type verboseInfo struct {
	PID         int
	SandboxID   string
	Namespaces  struct{ Net, IPC, UTS string }
	Config      *runtimeapi.PodSandboxConfig
	RuntimeSpec json.RawMessage
	Daemon      json.RawMessage
	DaemonError string
}

func verboseContainer(t *testing.T, c *testbed.Container, client *testbed.Client) (info verboseInfo) {
	t.Helper()
	response, err := client.Runtime.ContainerStatus(t.Context(), &runtimeapi.ContainerStatusRequest{ContainerId: c.ID, Verbose: true})
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal([]byte(response.GetInfo()["info"]), &info))
	return info
}

func verbosePod(t *testing.T, pod *testbed.Pod, client *testbed.Client) (info verboseInfo) {
	t.Helper()
	response, err := client.Runtime.PodSandboxStatus(t.Context(), &runtimeapi.PodSandboxStatusRequest{PodSandboxId: pod.ID, Verbose: true})
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal([]byte(response.GetInfo()["info"]), &info))
	return info
}

// mainProcess is a running container's first process, as the node numbers it.
func mainProcess(t *testing.T, n *testbed.Node, c *testbed.Container) int {
	t.Helper()
	pid := verboseContainer(t, c, n.Client).PID
	require.Positive(t, pid)
	return pid
}

func trimmedFile(t *testing.T, path ...string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	return strings.TrimSpace(string(text))
}

func procPath(pid int, name string) string { return fmt.Sprintf("/proc/%d/%s", pid, name) }

// procStatus parses the text of /proc/PID/status, with single spaces between the words of a value.
func procStatus(text string) map[string]string {
	values := map[string]string{}
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(line, ":")
		values[name] = strings.Join(strings.Fields(value), " ")
	}
	return values
}

// assertProcessAndExec checks lines of /proc/PID/status, for the container's own process and for an exec.
func assertProcessAndExec(t *testing.T, n *testbed.Node, c *testbed.Container, want map[string]string) {
	t.Helper()
	pid := mainProcess(t, n, c)
	// The runtime's own code may still be confining the process when the start returns.
	testbed.Eventually(t, "the container's command to run", func() error {
		if name := trimmedFile(t, procPath(pid, "comm")); name != "sleep" {
			return fmt.Errorf("the process is %s", name)
		}
		return nil
	})
	process, exec := procStatus(trimmedFile(t, procPath(pid, "status"))), procStatus(c.Exec("cat", "/proc/self/status").Stdout)
	for name, value := range want {
		assert.Equal(t, value, process[name], "%s of the process of %s", name, c.Config.GetMetadata().GetName())
		assert.Equal(t, value, exec[name], "%s of an exec in %s", name, c.Config.GetMetadata().GetName())
	}
}

func namespaceLink(t *testing.T, pid int, kind string) string {
	t.Helper()
	link, err := os.Readlink(procPath(pid, "ns/"+kind))
	require.NoError(t, err)
	return link
}

// controllerPath is a process's cgroup in the hierarchy that has the controller.
func controllerPath(t *testing.T, pid int, controller string) string {
	t.Helper()
	for line := range strings.Lines(trimmedFile(t, procPath(pid, "cgroup"))) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if testbed.CgroupV2() && fields[1] == "" || strings.Contains(","+fields[1]+",", ","+controller+",") {
			// crun keeps the processes one level below their scope.
			return strings.TrimSuffix(fields[2], "/container")
		}
	}
	require.FailNow(t, "no such cgroup controller", controller)
	return ""
}

// cgroupSetting reads a file, such as memory.max, of a process's cgroup.
func cgroupSetting(t *testing.T, pid int, file string) string {
	t.Helper()
	controller, _, _ := strings.Cut(file, ".")
	if testbed.CgroupV2() {
		return trimmedFile(t, "/sys/fs/cgroup", controllerPath(t, pid, controller), file)
	}
	return trimmedFile(t, "/sys/fs/cgroup", controller, controllerPath(t, pid, controller), file)
}

// pauseProcessesOf counts the processes named pause in a pod's cgroup.
func pauseProcessesOf(pod *testbed.Pod) (count int) {
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range processes {
		name, _ := os.ReadFile(dir + "/comm")
		groups, _ := os.ReadFile(dir + "/cgroup")
		if string(name) == "pause\n" && strings.Contains(string(groups), pod.Config.GetMetadata().GetUid()) {
			count++
		}
	}
	return count
}

// containersInDaemon lists the IDs of what the daemon holds for a pod, pause container included.
func containersInDaemon(n *testbed.Node, pod *runtimeapi.PodSandboxConfig) []string {
	uid := pod.GetMetadata().GetUid()
	if testbed.IsDocker() {
		return strings.Fields(n.Docker("ps", "--all", "--quiet", "--no-trunc", "--filter", "label=io.kubernetes.pod.uid="+uid))
	}
	return strings.Fields(n.Ctr("containers", "list", "--quiet", fmt.Sprintf(`labels."io.kubernetes.pod.uid"==%q`, uid)))
}

// nodeTraces lists the server's files, the node's mounts and its address leases. It suits only a test that runs alone.
func nodeTraces(t *testing.T, n *testbed.Node) []string {
	t.Helper()
	var traces []string
	for _, pattern := range []string{n.Server.Root + "/*/*", "/run/criserver/*/*", "/var/run/netns/*", "/var/lib/cni/networks/testbed/10.*"} {
		paths, err := filepath.Glob(pattern)
		require.NoError(t, err)
		traces = append(traces, paths...)
	}
	for line := range strings.Lines(trimmedFile(t, "/proc/self/mountinfo")) {
		traces = append(traces, "mount "+strings.Fields(line)[4])
	}
	return traces
}

func runtimeStatus(t *testing.T, client *testbed.Client) *runtimeapi.StatusResponse {
	t.Helper()
	response, err := client.Runtime.Status(t.Context(), &runtimeapi.StatusRequest{Verbose: true})
	require.NoError(t, err)
	return response
}

// advertisedHandlers maps the names of the node's runtime handlers to their features.
func advertisedHandlers(t *testing.T, client *testbed.Client) map[string]*runtimeapi.RuntimeHandlerFeatures {
	t.Helper()
	handlers := map[string]*runtimeapi.RuntimeHandlerFeatures{}
	for _, handler := range runtimeStatus(t, client).GetRuntimeHandlers() {
		handlers[handler.GetName()] = handler.GetFeatures()
	}
	return handlers
}

// directoryWith makes a directory that holds the given files, and that any user can read.
func directoryWith(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	require.NoError(t, os.Chmod(dir, 0o755))
	for name, text := range files {
		path := filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(text), 0o755))
	}
	return dir
}
