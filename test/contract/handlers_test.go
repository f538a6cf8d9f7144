package contract

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// runtimeOf tells which OCI runtime runs a container, by the state file that each keeps.
func runtimeOf(id string) string {
	for _, root := range []string{"/run/containerd/runc/*", "/run/docker/runtime-*/moby"} {
		for file, runtime := range map[string]string{"state.json": "runc", "status": "crun"} {
			if found, _ := filepath.Glob(filepath.Join(root, id, file)); len(found) > 0 {
				return runtime
			}
		}
	}
	return "unknown"
}

func TestHandlerCrun(t *testing.T) {
	underBothPIDModes(t, func(t *testing.T, n *testbed.Node, mode runtimeapi.NamespaceMode) {
		assert.NotNil(t, advertisedHandlers(t, n.Client)[testbed.CrunHandler])
		pod, err := n.TryRunPod(n.PodConfig(testbed.PodPID(mode)), testbed.CrunHandler)
		require.NoError(t, err)
		assert.Equal(t, testbed.CrunHandler, pod.Status().GetRuntimeHandler())

		if testbed.IsDocker() && testbed.IsLatest() && mode == runtimeapi.NamespaceMode_POD {
			// This Docker gives each container a time namespace, with which crun cannot join a PID namespace.
			_, err := pod.TryStart()
			assertRefusal(t, err, codes.Unimplemented, "namespace_options.pid", "time-namespaces")
			return
		}
		c := pod.Start(withResources(kubeletResources(64, 50000, 512)))
		assert.Equal(t, "crun", runtimeOf(c.ID))
		if testbed.IsDocker() || mode == runtimeapi.NamespaceMode_POD { // TestPodGetsAPauseProcessOnceItRuns has the other case.
			assert.Equal(t, "crun", runtimeOf(pod.ID))
		}
		assert.Equal(t, pod.Config.GetHostname()+"\n", c.Sh("hostname"))
		require.NoError(t, resizeError(t, n, c, kubeletResources(96, 70000, 1024)))
		assertLimits(t, c, mainProcess(t, n, c), kubeletResources(96, 70000, 1024))
		assert.Equal(t, testbed.Result{Stdout: "done\n", ExitCode: 3}, pod.RunToExit(testbed.Shell("echo done; exit 3")))
	})
}

func TestHandlerThatIsUnknownIsRefused(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := useInParallel(t)
	config := n.PodConfig()
	_, err := n.TryRunPod(config, "nvidia")
	assertRefusal(t, err, codes.InvalidArgument, "runtime_handler", "nvidia", testbed.CrunHandler)

	pod, err := n.TryRunPod(config, "")
	require.NoError(t, err)
	assert.Equal(t, "runc", runtimeOf(pod.Start().ID))
}

func TestHandlerThatWrapsRuncOutlivesARestart(t *testing.T) {
	n := testbed.Use(t)
	wrapper, calls := spyOn(t, "runc")
	if testbed.IsDocker() {
		n.Daemon.Reconfigure(testbed.DaemonConfig{Settings: map[string]json.RawMessage{"runtimes": fmt.Appendf(nil, `{"wrapped": {"path": %q}}`, wrapper)}})
	} else {
		n.Server.Reconfigure("--runtime-handlers=wrapped=" + wrapper)
	}
	testbed.Eventually(t, "the handler to be listed", func() error {
		if handlers := advertisedHandlers(t, n.Client); handlers["wrapped"] == nil {
			return fmt.Errorf("Status lists %v", handlers)
		}
		return nil
	})
	handlers := advertisedHandlers(t, n.Client)
	assertSameMessage(t, handlers[""], handlers["wrapped"])

	pod, err := n.TryRunPod(n.PodConfig(testbed.PodPID(runtimeapi.NamespaceMode_POD)), "wrapped")
	require.NoError(t, err)
	before := pod.Start()
	n.Server.Restart()
	after, other := pod.Start(), n.RunPod().Start()
	before.Sh("true")

	assert.Equal(t, "wrapped", pod.Status().GetRuntimeHandler())
	listed, err := n.Runtime.ListPodSandbox(t.Context(), &runtimeapi.ListPodSandboxRequest{Filter: &runtimeapi.PodSandboxFilter{Id: pod.ID}})
	require.NoError(t, err)
	assert.Equal(t, "wrapped", listed.GetItems()[0].GetRuntimeHandler())
	log := trimmedFile(t, calls)
	for _, id := range []string{pod.ID, before.ID, after.ID} {
		assert.Regexp(t, " create .*"+id, log)
	}
	assert.Regexp(t, " exec .*"+before.ID, log)
	assert.NotContains(t, log, other.ID)

	pod.Remove()
	require.NoError(t, os.Remove(wrapper))
	check := runNodeCheck(t, n, "--runtime-handlers=wrapped="+wrapper)
	assert.Contains(t, check.findings["runtime-handlers/error"], "wrapped: its binary "+wrapper+" is missing")
}
