package contract

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// containerdHeldRuntime is runc, but the first command with the given name after the file "armed"
// appears waits for the file "go", and then does what it is told.
const containerdHeldRuntime = `#!/bin/sh
dir=${0%%/*}
case " $* " in *" %s "*)
	if mv "$dir/armed" "$dir/held" 2>/dev/null; then
		until [ -e "$dir/go" ]; do sleep 0.05; done
		%s
	fi
esac
exec runc "$@"
`

func TestContainerdStartCutShortByACrashIsFinishedOrUndone(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "on Docker a start is one request")
	for name, held := range map[string]struct{ command, then string }{
		"create fails":    {"create", "exit 1"},
		"create succeeds": {"create", ":"},
		"start fails":     {"start", "exit 1"},
		"start succeeds":  {"start", ":"},
	} {
		t.Run(name, func(t *testing.T) {
			n := testbed.Use(t)
			dir := t.TempDir()
			runtime := filepath.Join(dir, "runtime")
			require.NoError(t, os.WriteFile(runtime, fmt.Appendf(nil, containerdHeldRuntime, held.command, held.then), 0o700))
			n.Server.Reconfigure("--runtime-handlers=held=" + runtime)
			pod, err := n.TryRunPod(n.PodConfig(), "held")
			require.NoError(t, err)
			sibling := pod.Start()
			n.WaitPause(pod) // Or its start could be the one that is held.
			_, shim := containerdProcesses(t, n, sibling.ID)
			container := pod.Create(testbed.Shell("test -t 1 && echo terminal; sleep 86400"), func(config *runtimeapi.ContainerConfig) { config.Tty = true })
			start := func() error {
				_, err := n.Runtime.StartContainer(t.Context(), &runtimeapi.StartContainerRequest{ContainerId: container.ID})
				return err
			}

			require.NoError(t, os.WriteFile(filepath.Join(dir, "armed"), nil, 0o600))
			first := make(chan error, 1)
			go func() { first <- start() }()
			testbed.Eventually(t, "the runtime to be held", func() error {
				_, err := os.Stat(filepath.Join(dir, "held"))
				return err
			})
			n.Server.Kill()
			require.Error(t, <-first)
			require.NoError(t, os.WriteFile(filepath.Join(dir, "go"), nil, 0o600))
			n.Server.Start()

			testbed.Eventually(t, "the container to run", func() error {
				if container.Status().GetState() != runtimeapi.ContainerState_CONTAINER_CREATED {
					return nil
				}
				return start()
			})
			require.Equal(t, runtimeapi.ContainerState_CONTAINER_RUNNING, container.Status().GetState(), container.Status().GetMessage())
			container.WaitOutput("terminal")
			assert.Equal(t, "alive\n", container.Sh("echo alive"))
			pod.Remove()
			assert.NotContains(t, n.Ctr("tasks", "ls")+n.Ctr("snapshots", "ls"), container.ID)
			containerdWaitGone(t, shim)
		})
	}
}
