package contract

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/tools/remotecommand"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// kubelet counts an exit code as a failed probe, and ignores an error.
func TestCommandThatCannotRunExitsAsInAShell(t *testing.T) {
	t.Parallel()
	n := testbed.Use(t)
	for _, handler := range []string{"", testbed.CrunHandler} {
		pod, err := n.TryRunPod(n.PodConfig(), handler)
		require.NoError(t, err)
		container := pod.Start()
		for program, code := range map[string]int{"/no/such/probe": 127, "no-such-probe": 127, "/etc/passwd": 126, "/etc": 126} {
			result := container.Exec(program)
			assert.Equal(t, code, result.ExitCode, "%q %s: %+v", handler, program, result)
			assert.Contains(t, result.Stderr, program, handler)
			assert.Empty(t, result.Stdout)
		}
		assert.Contains(t, []int{126, 127}, container.Exec("").ExitCode, "Kubernetes accepts a probe whose program is empty")
		const lookalike = "OCI runtime exec failed: no such file"
		assert.Equal(t, testbed.Result{Stdout: lookalike + "\n"}, container.Exec("echo", lookalike))

		var stdout, stderr strings.Builder
		code, err := container.StreamExec(t.Context(), testbed.SPDY, remotecommand.StreamOptions{Stdout: &stdout, Stderr: &stderr}, "no-such-probe")
		require.NoError(t, err)
		assert.Equal(t, 127, code)
		assert.Contains(t, stderr.String(), "no-such-probe")
		assert.Empty(t, stdout.String())
	}
}

func TestReasonAfterTheOOMKillOfAChild(t *testing.T) {
	t.Parallel()
	n := testbed.Use(t)
	pod := n.RunPod()
	for end, want := range map[string]string{"exit 0": "0 Completed", "exit 3": "3 OOMKilled", "exec sleep 86400": "137 Error"} {
		container := pod.Start(
			testbed.Shell("dd if=/dev/zero of=/dev/null bs=256M count=1; echo child $?; until [ -e /tmp/end ]; do sleep 0.05; done; "+end),
			func(config *runtimeapi.ContainerConfig) {
				config.Linux.Resources.MemoryLimitInBytes, config.Linux.Resources.Unified = 32<<20, nil
			})
		container.WaitOutput("child 137")
		if testbed.IsDocker() {
			testbed.Eventually(t, "Docker to hear of the kill", func() error {
				if !strings.Contains(n.Docker("events", "--since=1h", "--until=0s", "--filter=container="+container.ID, "--filter=event=oom"), "oom") {
					return errors.New("no event yet")
				}
				return nil
			})
		}
		if strings.HasPrefix(end, "exec") {
			container.Stop(0)
		} else {
			// The container may end before the command has.
			_, _ = n.Runtime.ExecSync(t.Context(), &runtimeapi.ExecSyncRequest{ContainerId: container.ID, Cmd: []string{"touch", "/tmp/end"}})
		}
		exited := container.WaitExit()
		assert.Equal(t, want, fmt.Sprint(exited.GetExitCode(), " ", exited.GetReason()))
	}
}
