package shims

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/tools/remotecommand"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/shims/recorder"
	"github.com/criserver/criserver/test/testbed"
)

// The same three handlers, for us and for the plugin. The first is set up as Kata's is, and no program on
// PATH has its type. The others have options in the table itself, and none.
const (
	ourHandlers = `{
  recorder: {
    type: io.containerd.elsewhere.v1, runtime-path: %[2]q, options: {TypeUrl: recorder.options, ConfigPath: /etc/recorder.toml},
    pod-annotations: [io.katacontainers.*], container-annotations: [dev.gvisor.*], privileged-without-host-devices: true
  },
  inline: {type: %[1]s, options: {Platform: systrap, Limits: {Threads: 3}}},
  bare: {type: %[1]s}
}`
	pluginHandlers = `
recorder.runtime_type = "io.containerd.elsewhere.v1"
recorder.runtime_path = %[2]q
recorder.options = {TypeUrl = "recorder.options", ConfigPath = "/etc/recorder.toml"}
recorder.pod_annotations = ["io.katacontainers.*"]
recorder.container_annotations = ["dev.gvisor.*"]
recorder.privileged_without_host_devices = true
inline.runtime_type = %[1]q
inline.options = {Platform = "systrap", Limits = {Threads = 3}}
bare.runtime_type = %[1]q
`
)

func TestRequestsAreThoseOfContainerdsPlugin(t *testing.T) {
	if !testbed.IsLatest() {
		t.Skip("the requests to match are those of containerd 2.4's plugin")
	}
	shim, err := exec.LookPath(recorder.Program)
	require.NoError(t, err)
	n := use(t, "--allow-other-cri-pods", "--runtime-handlers="+fmt.Sprintf(ourHandlers, recorder.Type, shim))
	n.Containerd.Reconfigure(testbed.DaemonConfig{CRIPlugin: true, PluginRuntimes: fmt.Sprintf(pluginHandlers, recorder.Type, shim)})
	plugin := n.Connect(testbed.ContainerdSocket)
	plugin.WaitReady()
	config := n.PodConfig(testbed.PodPID(runtimeapi.NamespaceMode_POD), func(config *runtimeapi.PodSandboxConfig) {
		config.Annotations["io.katacontainers.config.hypervisor.default_vcpus"] = "2"
		config.Linux.SecurityContext.Privileged = true
		config.Linux.Sysctls = map[string]string{"net.ipv4.tcp_syncookies": "0"}
		config.Linux.Resources = &runtimeapi.LinuxContainerResources{CpuPeriod: 100000, CpuQuota: 200000, CpuShares: 2048, MemoryLimitInBytes: 1 << 30}
	})
	volume := t.TempDir()
	theirs, ours := record(t, plugin, config, volume), record(t, n.Client, config, volume)

	for _, requests := range [][]recorder.Request{theirs, ours} {
		assert.Equal(t, recorder.Sandbox, requests[0].Process)
		assert.Equal(t, recorder.Request{Method: "Delete", Process: recorder.Sandbox, Connected: true}, requests[len(requests)-1])
	}
	assert.Equal(t, "2", ours[0].Spec.Annotations["io.katacontainers.config.hypervisor.default_vcpus"])
	assert.Contains(t, string(ours[0].Options.GetValue()), "/etc/recorder.toml")
	want, got := byProcess(t, theirs), byProcess(t, ours)
	require.ElementsMatch(t, slices.Collect(maps.Keys(want)), slices.Collect(maps.Keys(got)))
	for process := range want {
		assert.Equal(t, want[process], got[process], process)
	}
	assert.Contains(t, got["container-1"], "dev.gvisor.flag.debug")

	assert.Equal(t, optionsOf(t, plugin, "inline"), optionsOf(t, n.Client, "inline"))
	assert.Equal(t, optionsOf(t, plugin, "bare"), optionsOf(t, n.Client, "bare"))
}

// optionsOf returns the options with which a handler's sandbox is created.
func optionsOf(t *testing.T, client *testbed.Client, handler string) string {
	t.Helper()
	pod, err := client.TryRunPod(client.PodConfig(), handler)
	require.NoError(t, err)
	requests, err := recorder.Read(pod.ID)
	require.NoError(t, err)
	return fmt.Sprintf("%s %q", requests[0].Options.GetTypeUrl(), requests[0].Options.GetValue())
}

// record takes a pod through its life, and returns what its shim was asked.
func record(t *testing.T, client *testbed.Client, config *runtimeapi.PodSandboxConfig, volume string) []recorder.Request {
	t.Helper()
	pod := runPod(t, client, config)
	server := pod.Start(testbed.Mount(volume, "/data"), func(config *runtimeapi.ContainerConfig) {
		config.Annotations["dev.gvisor.flag.debug"] = "true"
		config.Linux.Resources.MemoryLimitInBytes = 64 << 20
	})
	assert.Equal(t, "probed\n", server.Sh("echo probed"))
	var out bytes.Buffer
	_, err := server.StreamExec(t.Context(), testbed.SPDY, remotecommand.StreamOptions{Stdin: strings.NewReader("input"), Stdout: &out, Stderr: &bytes.Buffer{}}, "cat")
	require.NoError(t, err)
	assert.Equal(t, "input", out.String())
	waiting, giveUp := context.WithCancel(t.Context())
	go func() {
		_, _ = client.Runtime.ExecSync(waiting, &runtimeapi.ExecSyncRequest{ContainerId: server.ID, Cmd: []string{"sleep", "86400"}})
	}()
	awaitRequest(t, pod, "Start", "container-1 sleep 86400")
	server.Sh("true") // The shim takes one request at a time, so the start above has been answered after this.
	giveUp()
	for _, command := range []string{"sh -c echo probed", "cat", "sleep 86400", "sh -c true"} {
		awaitRequest(t, pod, "Delete", "container-1 "+command)
	}
	_, err = client.Runtime.UpdateContainerResources(t.Context(), &runtimeapi.UpdateContainerResourcesRequest{
		ContainerId: server.ID, Linux: &runtimeapi.LinuxContainerResources{CpuPeriod: 100000, CpuQuota: 50000, CpuShares: 512, MemoryLimitInBytes: 96 << 20},
	})
	require.NoError(t, err)

	filter := pod.Start(testbed.Command("cat"), withStdin(true))
	feed(t, filter, "input\n")
	filter.WaitExit()
	pod.Start(func(config *runtimeapi.ContainerConfig) {
		config.Tty, config.Stdin, config.Linux.SecurityContext.Privileged = true, true, true
	})
	server.Stop(600)
	pod.Stop()
	pod.Remove()
	requests, err := recorder.Read(pod.ID)
	require.NoError(t, err)
	return requests
}

func awaitRequest(t *testing.T, pod *testbed.Pod, method, process string) {
	t.Helper()
	testbed.Eventually(t, method+" of "+process, func() error {
		requests, err := recorder.Read(pod.ID)
		if slices.ContainsFunc(requests, func(r recorder.Request) bool { return r.Method == method && r.Process == process }) {
			return nil
		}
		return cmp.Or(err, errors.New("the shim has had no such request"))
	})
}

var (
	anyID   = regexp.MustCompile(`[0-9a-f]{64}`)
	anyPath = regexp.MustCompile(`=.*`)
)

// byProcess writes out each process's requests in their order, without IDs and the deliberate differences.
// Those are listed in docs/sandboxes.md.
func byProcess(t *testing.T, requests []recorder.Request) map[string]string {
	t.Helper()
	texts := map[string]string{}
	for _, request := range requests {
		if request.Spec != nil {
			levelSpec(request.Spec)
		}
		if request.Command != nil {
			levelProcess(request.Command)
		}
		if request.Process == recorder.Sandbox && request.Spec != nil {
			levelSandbox(request.Spec)
		}
		if request.Resources != nil {
			request.Resources.Devices = nil // An update of ours leaves the device rules alone.
		}
		for _, mount := range request.Rootfs {
			// Each shim passes this on to the node's kernel.
			mount.Options = slices.DeleteFunc(mount.GetOptions(), func(option string) bool { return option == "volatile" })
			for i, option := range mount.GetOptions() {
				mount.Options[i] = anyPath.ReplaceAllString(option, "")
			}
		}
		text, err := json.MarshalIndent(request, "", " ")
		require.NoError(t, err)
		texts[request.Process] += anyID.ReplaceAllString(string(text), "ID") + "\n"
	}
	return texts
}

func levelProcess(process *specs.Process) {
	slices.Sort(process.Env)
	for _, list := range [][]string{process.Capabilities.Bounding, process.Capabilities.Effective, process.Capabilities.Permitted} {
		slices.Sort(list)
	}
}

// levelSandbox leaves out what confines the pause process, and what a sandbox does not take from it.
func levelSandbox(spec *specs.Spec) {
	spec.Process.Capabilities, spec.Linux.Seccomp = nil, nil
	spec.Process.Env = slices.DeleteFunc(spec.Process.Env, func(variable string) bool { return strings.HasPrefix(variable, "HOSTNAME=") })
	spec.Mounts = slices.DeleteFunc(spec.Mounts, func(mount specs.Mount) bool {
		return slices.Contains([]string{"/etc/hostname", "/etc/hosts", "/sys/fs/cgroup"}, mount.Destination)
	})
	for i, mount := range spec.Mounts {
		if mount.Type == "bind" || mount.Type == "sysfs" {
			spec.Mounts[i].Options = nil
		}
	}
	spec.Linux.Resources.Memory = cmp.Or(spec.Linux.Resources.Memory, &specs.LinuxMemory{})
	for i, namespace := range spec.Linux.Namespaces {
		if namespace.Type == specs.IPCNamespace || namespace.Type == specs.UTSNamespace {
			spec.Linux.Namespaces[i].Path = "" // We make these ourselves, and a sandbox has its own.
		}
	}
}

func levelSpec(spec *specs.Spec) {
	levelProcess(spec.Process)
	for i, mount := range spec.Mounts {
		slices.Sort(mount.Options)
		if anyID.MatchString(mount.Source) {
			spec.Mounts[i].Source = "the pod's own"
		}
	}
	slices.SortStableFunc(spec.Mounts, func(a, b specs.Mount) int { return strings.Compare(a.Destination, b.Destination) })
	for i, namespace := range spec.Linux.Namespaces {
		if namespace.Path != "" {
			spec.Linux.Namespaces[i].Path = "joined"
		}
	}
	slices.SortFunc(spec.Linux.Namespaces, func(a, b specs.LinuxNamespace) int { return strings.Compare(string(a.Type), string(b.Type)) })
}
