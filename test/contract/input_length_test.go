package contract

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// pathOfLength returns an absolute path whose elements are all within the kernel's limit.
func pathOfLength(bytes int) string {
	return strings.Repeat("/"+strings.Repeat("d", 99), bytes/100+1)[:bytes]
}

func assertShortRefusal(t *testing.T, err error, field string) {
	t.Helper()
	if assert.Less(t, len(status.Convert(err).Message()), 1<<10, "the length of the error for %s", field) {
		assertRefusal(t, err, codes.InvalidArgument, field)
	}
}

// runc hangs on an error that is too large for its pipe, and its errors quote these fields.
func TestInputPathsBeyondTheKernelsLimits(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := useInParallel(t)
	pod := n.RunPod()
	running := pod.Start()
	dir := t.TempDir()
	for name, path := range map[string]string{
		"huge": pathOfLength(100 << 10), "one-over": pathOfLength(unix.PathMax + 1), "long-name": "/a/" + strings.Repeat("n", unix.NAME_MAX+1),
	} {
		filled := strings.NewReplacer("ABSOLUTE", path, "RELATIVE", path[1:], "DIR", dir, "IMAGE", testbed.BusyboxImage).Replace
		for _, bad := range []badField{
			{`working_dir: "ABSOLUTE"`, "working_dir"},
			{`log_path: "RELATIVE"`, "log_path"},
			{`mounts { host_path: "DIR" container_path: "ABSOLUTE" }`, "container_path"},
			{`mounts { host_path: "ABSOLUTE" container_path: "/data" }`, "host_path"},
			{`mounts { image { image: "IMAGE" } readonly: true container_path: "/data" image_sub_path: "RELATIVE" }`, "image_sub_path"},
			{`devices { host_path: "/dev/null" container_path: "ABSOLUTE" }`, "devices.container_path"},
			{`devices { host_path: "ABSOLUTE" }`, "devices.host_path"},
			{`linux { security_context { masked_paths: "ABSOLUTE" } }`, "masked_paths"},
			{`linux { security_context { readonly_paths: "ABSOLUTE" } }`, "readonly_paths"},
			{`linux { security_context { seccomp { profile_type: Localhost localhost_ref: "ABSOLUTE" } } }`, "localhost_ref"},
		} {
			assertShortRefusal(t, createError(pod, withConfig(parseChange(t, filled(bad.change), &runtimeapi.ContainerConfig{}))), bad.word)
		}
		assertShortRefusal(t, createError(pod, testbed.Command(path)), "command")
		for field, config := range map[string]testbed.ImageConfig{
			"WORKDIR": {WorkingDir: path}, "command": {Entrypoint: []string{path}}, "VOLUME": {Volumes: map[string]struct{}{path: {}}},
		} {
			image := n.Registry.Push(fmt.Sprintf("lengths:%s-%s", name, field), testbed.ImageSpec{Scratch: true, Config: config})
			assertShortRefusal(t, createError(pod, testbed.Image(image.Ref), testbed.Command()), field)
		}
		assertShortRefusal(t, runPodError(n.Client, withPodConfig(&runtimeapi.PodSandboxConfig{LogDirectory: dir + path})), "log_directory")
		assertShortRefusal(t, runPodError(n.Client, withPodLinux(&runtimeapi.LinuxPodSandboxConfig{CgroupParent: path})), "cgroup_parent")
		_, err := n.Runtime.Exec(t.Context(), &runtimeapi.ExecRequest{ContainerId: running.ID, Cmd: []string{path}, Stdout: true})
		require.Error(t, err, "the ExecSync below would hang")
		assertShortRefusal(t, err, "cmd")
		_, err = n.Runtime.ExecSync(t.Context(), &runtimeapi.ExecSyncRequest{ContainerId: running.ID, Cmd: []string{path}})
		assertShortRefusal(t, err, "cmd")
	}
	assertShortRefusal(t, createError(pod, withConfig(&runtimeapi.ContainerConfig{LogPath: pathOfLength(unix.PathMax - 1)[1:]})), "log_directory")
}

func TestInputPathsWithinTheKernelsLimits(t *testing.T) {
	pod := useInParallel(t).RunPod()
	// The daemons put the path of the container's root before it.
	deep := pathOfLength(3500) + "/" + strings.Repeat("n", unix.NAME_MAX)
	script := "pwd #" + strings.Repeat("x", 100<<10)
	assert.Equal(t, testbed.Result{Stdout: deep + "\n"}, pod.RunToExit(testbed.Shell(script), withConfig(&runtimeapi.ContainerConfig{WorkingDir: deep})))

	// Quoting makes four bytes of each of these, so this is about the largest error that a path can still cause.
	unprintable := "/bin/busybox" + strings.ReplaceAll(pathOfLength(unix.PathMax-20), "d", "\x01")
	for _, option := range []testbed.ContainerOption{testbed.Command(unprintable), testbed.Mount(t.TempDir(), unprintable)} {
		_, err := pod.TryStart(option)
		require.Error(t, err)
	}
}

func TestInputOtherTextThatAnErrorWouldQuote(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := useInParallel(t)
	pod := n.RunPod()
	huge := strings.Repeat("1", 100<<10)
	for field, resources := range map[string]*linuxResources{
		"cpuset_cpus": {CpusetCpus: huge}, "cpuset_mems": {CpusetMems: huge},
		"page_size":   {HugepageLimits: []*runtimeapi.HugepageLimit{{PageSize: huge + "MB"}}},
		"unified key": {Unified: map[string]string{"memory." + huge: "1"}}, "memory.high": {Unified: map[string]string{"memory.high": huge}},
	} {
		assertShortRefusal(t, createError(pod, withResources(resources)), field)
	}
	assertShortRefusal(t, createError(pod, withSecurity(&containerSecurity{RunAsUsername: "u" + huge})), "run_as_username")
	image := n.Registry.Push("lengths:nul", testbed.ImageSpec{Config: testbed.ImageConfig{Env: []string{"BROKEN=\x00" + huge}}})
	assertShortRefusal(t, createError(pod, testbed.Image(image.Ref)), "BROKEN")
}
