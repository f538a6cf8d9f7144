package contract

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func podUnder(t *testing.T, n *testbed.Node, handler string, options ...testbed.PodOption) *testbed.Pod {
	t.Helper()
	pod, err := n.TryRunPod(n.PodConfig(options...), handler)
	require.NoError(t, err)
	return pod
}

// annotationsInBundle reads the spec that the OCI runtime was given for a running container.
func annotationsInBundle(t *testing.T, id string) map[string]string {
	t.Helper()
	found, _ := filepath.Glob(filepath.Join("/run/containerd/io.containerd.runtime.v2.task/*", id, "config.json"))
	require.Len(t, found, 1)
	var spec specs.Spec
	require.NoError(t, json.Unmarshal([]byte(trimmedFile(t, found[0])), &spec))
	return spec.Annotations
}

// spyOn returns a program that writes its arguments to a file, and then runs another.
func spyOn(t *testing.T, program string) (spy, calls string) {
	t.Helper()
	path, err := exec.LookPath(program)
	require.NoError(t, err)
	calls = filepath.Join(t.TempDir(), "calls")
	return filepath.Join(directoryWith(t, map[string]string{"spy": fmt.Sprintf("#!/bin/sh\necho \"$*\" >>'%s'\nexec '%s' \"$@\"\n", calls, path)}), "spy"), calls
}

func TestHandlerSettingsShapeContainers(t *testing.T) {
	n := testbed.Use(t)
	// Both daemons have runc without being told of it. On containerd, this crun is runc too.
	n.Server.Reconfigure(`--runtime-handlers={runc: {pod-annotations: ["pod.example.*", "io.*"], container-annotations: [container.example/*], privileged-without-host-devices: true},` +
		` crun: {privileged-without-host-devices: true, privileged-without-host-devices-all-devices-allowed: true, cgroup-writable: true}}`)
	privilegedPod, privileged := withPodSecurity(&sandboxSecurity{Privileged: true}), withSecurity(&containerSecurity{Privileged: true})
	const useOtherDevice = "mknod /dev/other c 60 9 && cat /dev/other"

	t.Run("annotations", func(t *testing.T) {
		n := testbed.Use(t)
		config := n.PodConfig(testbed.PodPID(runtimeapi.NamespaceMode_POD), withPodConfig(&runtimeapi.PodSandboxConfig{Annotations: map[string]string{
			"pod.example.size": "a \"b\"", "pod.example.org/path": "no", "container.example/name": "no", "io.containerd.runc.v2.group": "elsewhere",
		}}))
		pod, err := n.TryRunPod(config, "")
		if n.DockerAPIBefore(43) {
			assertRefusal(t, err, codes.Unimplemented, "annotations", "Docker 24")
			return
		}
		require.NoError(t, err)
		c := pod.Start(withConfig(&runtimeapi.ContainerConfig{Annotations: map[string]string{"container.example/gpu": "0", "pod.example.other": "no"}}))
		for id, want := range map[string]map[string]string{
			pod.ID: {"pod.example.size": "a \"b\""},
			c.ID:   {"pod.example.size": "a \"b\"", "container.example/gpu": "0"},
		} {
			passed := map[string]string{}
			for name, value := range annotationsInBundle(t, id) {
				if strings.Contains(name, "example") || value == "elsewhere" {
					passed[name] = value
				}
			}
			assert.Equal(t, want, passed)
		}
	})
	t.Run("privileged without host devices", func(t *testing.T) {
		n := testbed.Use(t)
		// Docker 20.10 would refuse kubelet's own annotations, which match io.*.
		pod := podUnder(t, n, "runc", privilegedPod, func(config *runtimeapi.PodSandboxConfig) { config.Annotations = nil })
		card := &runtimeapi.Device{HostPath: driverlessDevice(t, t.TempDir()+"/card", 1), ContainerPath: "/dev/card", Permissions: "rw"}
		c := pod.Start(privileged, withDevices(card))
		assertProcessAndExec(t, n, c, map[string]string{"CapEff": capabilityMask(grantableCapabilities(t, n)), "Seccomp": "0"})
		assert.Contains(t, mountFlagsIn(c, "/sys"), "rw")
		assert.Empty(t, mountFlagsIn(c, "/proc/sys"))
		assert.NotZero(t, c.Exec("test", "-e", "/dev/kmsg").ExitCode, "it has the node's devices")
		assert.Contains(t, c.Exec("cat", "/dev/card").Stderr, deviceAllowed)
		assert.Contains(t, c.Exec("sh", "-c", useOtherDevice).Stderr, deviceDenied)
	})
	t.Run("all devices allowed, and a writable cgroup", func(t *testing.T) {
		n := testbed.Use(t)
		pod := podUnder(t, n, testbed.CrunHandler, privilegedPod)
		c := pod.Start(privileged)
		assert.NotZero(t, c.Exec("test", "-e", "/dev/kmsg").ExitCode, "it has the node's devices")
		assert.Contains(t, c.Exec("sh", "-c", useOtherDevice).Stderr, deviceAllowed)

		if !testbed.CgroupV2() || n.DockerAPIBefore(48) {
			assertRefusal(t, createError(pod), codes.Unimplemented, "cgroup-writable")
		} else {
			pod.Start().Sh("mkdir /sys/fs/cgroup/own && rmdir /sys/fs/cgroup/own")
		}
	})
}

// baseSpecWithEdits returns a file with what `ctr oci spec` prints, as an operator would edit it.
func baseSpecWithEdits(t *testing.T, n *testbed.Node, hookRan string) string {
	t.Helper()
	var base specs.Spec
	require.NoError(t, json.Unmarshal([]byte(n.Ctr("oci", "spec")), &base))
	base.Process.Rlimits = []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: 300, Hard: 400}}
	base.Process.Env = []string{"FROM_BASE=base", "SHADOWED=base"}
	base.Process.Capabilities.Bounding = []string{"CAP_CHOWN", "CAP_KILL"}
	base.Mounts = append(base.Mounts, specs.Mount{
		Destination: "/from-base", Type: "bind", Source: directoryWith(t, map[string]string{"file": "mounted"}), Options: []string{"rbind", "ro"},
	})
	base.Hooks = &specs.Hooks{CreateRuntime: []specs.Hook{{Path: "/bin/sh", Args: []string{"sh", "-c", "cat >>" + hookRan}}}}
	base.Linux.Resources.Pids = &specs.LinuxPids{Limit: new(int64(77))}
	base.Linux.Seccomp = &specs.LinuxSeccomp{
		DefaultAction: specs.ActAllow, Syscalls: []specs.LinuxSyscall{{Names: []string{"mkdir", "mkdirat"}, Action: specs.ActErrno}},
	}
	text, err := json.Marshal(base)
	require.NoError(t, err)
	return filepath.Join(directoryWith(t, map[string]string{"base.json": string(text)}), "base.json")
}

func TestHandlerRuntimeSettingsOnContainerd(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker takes these from daemon.json")
	n := testbed.Use(t)
	dir := t.TempDir()
	base := baseSpecWithEdits(t, n, dir+"/hook-ran")
	runc, runcCalls := spyOn(t, "runc")
	shim, shimCalls := spyOn(t, "containerd-shim-runc-v2")
	// This shim saves containerd's record of its container, and fails.
	otherShim := filepath.Join(directoryWith(t, map[string]string{"shim": fmt.Sprintf(
		"#!/bin/sh\ncase \"$*\" in *' start') ctr --namespace k8s.io containers info \"${PWD##*/}\" >'%s/record';; esac\nexit 1\n", dir)}), "shim")
	shimCgroup := controllerPath(t, mainProcess(t, n, n.RunPod().Start()), "pids")
	n.Server.Reconfigure("--default-ulimits=nofile=500:600,core=7:7", fmt.Sprintf(
		`--runtime-handlers={based: {base-runtime-spec: %q},`+
			` tuned: {runtime-path: %q, options: {BinaryName: %q, Root: %q, NoPivotRoot: true, NoNewKeyring: true, ShimCgroup: %q}},`+
			` other: {type: io.containerd.other.v1, runtime-path: %q, options: {TypeUrl: io.containerd.other.v1.options, ConfigPath: /etc/other.toml}}}`,
		base, shim, runc, dir+"/root", shimCgroup, otherShim))

	t.Run("base spec", func(t *testing.T) {
		n := testbed.Use(t)
		require.NoError(t, os.Remove(base), "it was read at the start")
		pod := podUnder(t, n, "based", withPodSecurity(&sandboxSecurity{Privileged: true}), testbed.PodPID(runtimeapi.NamespaceMode_POD))
		c := pod.Start(withVariable("SHADOWED", "request"), withSecurity(&containerSecurity{Capabilities: &runtimeapi.Capability{DropCapabilities: []string{"KILL"}}}))
		assertProcessAndExec(t, n, c, map[string]string{"CapEff": capabilityMask(1), "Seccomp": "2"})
		pid := mainProcess(t, n, c)
		assert.Regexp(t, `(?s)core file size +7 +7 .*open files +300 +400 `, trimmedFile(t, procPath(pid, "limits")))
		if testbed.IsLatest() {
			assert.Equal(t, "300\n", c.Sh("ulimit -n"))
		} else {
			t.Log("an exec's limit of open files is not checked: " + racyExecNofile)
		}
		assert.Equal(t, "base request mounted\n", c.Sh("echo $FROM_BASE $SHADOWED $(cat /from-base/file)"))
		assert.Contains(t, c.Exec("mkdir", "/tmp/made").Stderr, "Operation not permitted")
		require.NoError(t, resizeError(t, n, c, kubeletResources(64, 50000, 512)))
		assert.Equal(t, "77", cgroupSetting(t, pid, "pids.max"))
		hooked := trimmedFile(t, dir, "hook-ran")
		assert.Contains(t, hooked, `"id":"`+c.ID)
		assert.NotContains(t, hooked, `"id":"`+pod.ID, "a pause container takes no base spec")

		pod.Start(withSecurity(&containerSecurity{Privileged: true})).Sh("mkdir /tmp/made")
	})
	t.Run("runc's options and the shim's path", func(t *testing.T) {
		n := testbed.Use(t)
		c := podUnder(t, n, "tuned").Start()
		assert.Regexp(t, "-id "+c.ID+".* start", trimmedFile(t, shimCalls))
		assert.Regexp(t, " create .*--no-pivot --no-new-keyring .*"+c.ID, trimmedFile(t, runcCalls))
		assert.FileExists(t, filepath.Join(dir, "root/k8s.io", c.ID, "state.json"))
		_, shimPID := containerdProcesses(t, n, c.ID)
		assert.Equal(t, shimCgroup, controllerPath(t, shimPID, "pids"))
		assert.Equal(t, "runs\n", c.Sh("echo runs"))
	})
	t.Run("another shim's options", func(t *testing.T) {
		n := testbed.Use(t)
		_, err := n.TryRunPod(n.PodConfig(), "other")
		require.Error(t, err)
		var record struct {
			Runtime struct {
				Name    string
				Options struct {
					TypeURL string `json:"type_url"`
					Value   []byte
				}
			}
		}
		require.NoError(t, json.Unmarshal([]byte(trimmedFile(t, dir, "record")), &record))
		assert.Equal(t, "io.containerd.other.v1", record.Runtime.Name)
		assert.Equal(t, "runtimeoptions.v1.Options", record.Runtime.Options.TypeURL)
		var options runtimeoptions.Options
		require.NoError(t, proto.Unmarshal(record.Runtime.Options.Value, &options))
		assertSameMessage(t, &runtimeoptions.Options{TypeUrl: "io.containerd.other.v1.options", ConfigPath: "/etc/other.toml"}, &options)
	})
}

func TestCheckNamesWhatAHandlerLacks(t *testing.T) {
	n := useInParallel(t)
	handlers := `{a: {binary: /absent/runtime}, b: absent-runtime, c: io.containerd.absent.v2, d: {runtime-path: /absent/shim}, e: {snapshotter: absent},` +
		` f: {type: io.containerd.other.v1, runtime-path: /bin/false, options: {ConfigPath: /absent/shim.toml}}}`
	want := []string{
		"a: its binary /absent/runtime is missing", "b (the default): its binary absent-runtime is not on PATH", "c: its shim containerd-shim-absent-v2 is not on PATH",
		"d: its shim /absent/shim is missing", `"e" is off`, "f: its ConfigPath /absent/shim.toml is missing",
	}
	if testbed.IsDocker() {
		want = []string{`"a" is off: Docker has no such runtime`, `The default runtime handler "b" is off`}
	}
	check := runNodeCheck(t, n, "--runtime-handlers="+handlers, "--default-runtime-handler=b")
	assert.False(t, check.podsCanRun)
	for _, finding := range want {
		assert.Contains(t, check.findings["runtime-handlers/error"], finding)
	}
	assert.Regexp(t, `^(crun, )?(io.containerd.runc.v2, )?runc\s+$`, check.findings["runtime-handlers/ok"])
}
