package contract

import (
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

//go:embed testdata/pause.c
var pauseSource string

// pushPauseProgram compiles the stand-in for Kubernetes' pause, and pushes it as an image with that one's layout.
func pushPauseProgram(t *testing.T, n *testbed.Node, name string, flags ...string) string {
	t.Helper()
	dir := directoryWith(t, map[string]string{"pause.c": pauseSource})
	program := filepath.Join(dir, "pause")
	n.MustRun("gcc", append(flags, "-Os", "-o", program, program+".c")...)
	files, err := testbed.ProgramFiles(program, "/pause")
	require.NoError(t, err)
	return n.Registry.Push(name, testbed.ImageSpec{Scratch: true, Files: files, Config: testbed.ImageConfig{Entrypoint: []string{"/pause"}, User: "65535:65535"}}).Ref
}

// seccompInDocker returns the filter that Docker gave to the OCI runtime.
func seccompInDocker(t *testing.T, n *testbed.Node, id string) *specs.LinuxSeccomp {
	t.Helper()
	var spec specs.Spec
	require.NoError(t, json.Unmarshal([]byte(n.MustRun("ctr", "--namespace", "moby", "containers", "info", "--spec", id)), &spec))
	return spec.Linux.Seccomp
}

// alwaysAllowed lists the system calls that a filter allows whatever their arguments.
func alwaysAllowed(filter *specs.LinuxSeccomp) (names []string) {
	for _, rule := range filter.Syscalls {
		if rule.Action == specs.ActAllow && len(rule.Args) == 0 {
			names = append(names, rule.Names...)
		}
	}
	return names
}

func hasShortSeccomp(t *testing.T, n *testbed.Node, pod *testbed.Pod) bool {
	t.Helper()
	filter := seccompInDocker(t, n, pod.ID)
	require.NotNil(t, filter, "the pause container has no seccomp filter")
	return !slices.Contains(alwaysAllowed(filter), "connect")
}

// assertPauseWorks needs a pod with a shared PID namespace. It ends the pause container.
func assertPauseWorks(t *testing.T, n *testbed.Node, pod *testbed.Pod) {
	t.Helper()
	pid := dockerInspected(t, n, pod.ID).State.Pid
	assert.Equal(t, "2", procStatus(trimmedFile(t, procPath(pid, "status")))["Seccomp"])

	c := pod.Start()
	orphan := strings.TrimSpace(c.Sh("sh -c 'sleep 86400 >/dev/null 2>&1 & echo $!'"))
	require.Equal(t, "1", procStatus(c.Sh("cat /proc/" + orphan + "/status"))["PPid"])
	c.Sh("kill " + orphan)
	testbed.Eventually(t, "the pause container reaps the orphan", func() error {
		if c.Exec("test", "!", "-e", "/proc/"+orphan).ExitCode != 0 {
			return errors.New("it is still there")
		}
		return nil
	})
	c.Stop(0)

	require.NoError(t, syscall.Kill(pid, syscall.SIGTERM))
	assert.Equal(t, "0", n.Docker("wait", pod.ID))
}

func TestDockerPauseSeccompIsWithinTheDefault(t *testing.T) {
	onDockerNode(t, func(n *testbed.Node) {
		n.Server.Restart() // An earlier test may have made a pause container fail.
		pod := n.RunPod()
		require.True(t, hasShortSeccomp(t, n, pod))
		workload := pod.Start(withSeccomp(&runtimeapi.SecurityProfile{}), withSecurity(&containerSecurity{
			Capabilities: &runtimeapi.Capability{DropCapabilities: []string{"ALL"}},
		}))
		short, standard := seccompInDocker(t, n, pod.ID), seccompInDocker(t, n, workload.ID)
		assert.Equal(t, specs.ActErrno, short.DefaultAction)
		assert.Contains(t, alwaysAllowed(standard), "connect", "a workload keeps Docker's default")
		for _, rule := range short.Syscalls {
			assert.Subset(t, alwaysAllowed(standard), rule.Names)
		}
	})
}

func TestDockerKnownPauseWorksUnderShortSeccomp(t *testing.T) {
	onDockerNode(t, func(n *testbed.Node) {
		for _, image := range []string{testbed.PauseImage, pushPauseProgram(t, n, "mirror/sandbox:static", "-static")} {
			n.Server.Reconfigure("--pod-infra-container-image=" + image)
			shared := n.RunPod(testbed.PodPID(runtimeapi.NamespaceMode_POD))
			assert.True(t, hasShortSeccomp(t, n, shared), image)
			assertPauseWorks(t, n, shared)

			underCrun, err := n.TryRunPod(n.PodConfig(), testbed.CrunHandler)
			require.NoError(t, err)
			for _, pod := range []*testbed.Pod{
				underCrun,
				n.RunPod(testbed.HostNetwork, testbed.PodPID(runtimeapi.NamespaceMode_NODE)),
				n.RunPod(withPodSecurity(&sandboxSecurity{Privileged: true})),
			} {
				pod.Start()
				assert.True(t, hasShortSeccomp(t, n, pod), image)
				assert.Equal(t, runtimeapi.PodSandboxState_SANDBOX_READY, pod.Status().GetState(), image)
			}
			assert.Empty(t, n.Docker("ps", "-aq", "--filter", "label=io.criserver.role=scratch"))
		}
	})
}

func TestDockerOtherPauseKeepsDefaultSeccomp(t *testing.T) {
	onDockerNode(t, func(n *testbed.Node) {
		script := n.Registry.Push("pause:script", testbed.ImageSpec{
			Files:  map[string]testbed.File{"/pause": {Content: "#!/bin/sh\nsleep 86400 & wait\n"}},
			Config: testbed.ImageConfig{Entrypoint: []string{"/pause"}},
		}).Ref
		for _, image := range []string{script, pushPauseProgram(t, n, "pause:dynamic")} {
			n.Server.Reconfigure("--pod-infra-container-image=" + image)
			assert.False(t, hasShortSeccomp(t, n, n.RunPod()), image)
		}
	})
}

func TestDockerPauseKeepsChosenSeccomp(t *testing.T) {
	onDockerNode(t, func(n *testbed.Node) {
		n.Server.Restart() // An earlier test may have made a pause container fail.
		profile := filepath.Join(t.TempDir(), "profile.json")
		require.NoError(t, os.WriteFile(profile, []byte(`{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["acct"], "action": "SCMP_ACT_ERRNO"}]}`), 0o644))
		with := func(seccomp *runtimeapi.SecurityProfile) *specs.LinuxSeccomp {
			return seccompInDocker(t, n, n.RunPod(withPodSecurity(&sandboxSecurity{Seccomp: seccomp})).ID)
		}
		assert.Nil(t, with(&runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_Unconfined}))
		assert.Equal(t, specs.ActAllow, with(localProfile(profile)).DefaultAction)

		n.Dockerd.Reconfigure(testbed.DaemonConfig{Settings: map[string]json.RawMessage{"seccomp-profile": fmt.Appendf(nil, "%q", profile)}})
		assert.Equal(t, specs.ActAllow, with(&runtimeapi.SecurityProfile{}).DefaultAction, "daemon.json's profile is the default")
	})
}

func TestDockerPauseThatFailsUnderShortSeccompGetsTheDefault(t *testing.T) {
	onDockerNode(t, func(n *testbed.Node) {
		n.Server.Reconfigure("--pod-infra-container-image=" + pushPauseProgram(t, n, "pause:variant", "-static", "-DNEEDS_SOCKET"))
		// The program may exit before or after the pod's start has ended.
		if first, err := n.TryRunPod(n.PodConfig(), ""); err == nil {
			testbed.Eventually(t, "the first pod dies", func() error {
				if first.Status().GetState() == runtimeapi.PodSandboxState_SANDBOX_READY {
					return errors.New("it is ready")
				}
				return nil
			})
		}
		second := n.RunPod(testbed.PodPID(runtimeapi.NamespaceMode_POD))
		assert.False(t, hasShortSeccomp(t, n, second))
		assertPauseWorks(t, n, second)
		assert.Contains(t, n.Server.Log(), "failed under the short seccomp profile")
	})
}
