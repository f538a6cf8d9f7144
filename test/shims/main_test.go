// Package shims tests what criserver asks of a sandboxed runtime's shim, on the stand-in in ./recorder.
package shims

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/client-go/tools/remotecommand"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/shims/recorder"
	"github.com/criserver/criserver/test/testbed"
)

const handler = "recorder"

// The test binary is the shim too, which saves a build.
func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == recorder.Program {
		exit(recorder.Main())
	}
	os.Exit(testbed.Run(func() int {
		if err := installShim(); err != nil {
			exit(err)
		}
		return m.Run()
	}))
}

func exit(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// installShim puts the shim beside the server, in the node's own directory on PATH.
func installShim() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	server, err := exec.LookPath("criserver")
	if err != nil {
		return err
	}
	return os.Symlink(self, filepath.Join(filepath.Dir(server), recorder.Program))
}

func use(t *testing.T, serverFlags ...string) *testbed.Node {
	t.Helper()
	testbed.OnlyOn(t, testbed.Containerd, "under Docker it is dockerd that makes the requests")
	n := testbed.Use(t)
	n.Server.Reconfigure(serverFlags...)
	return n
}

func runPod(t *testing.T, client *testbed.Client, config *runtimeapi.PodSandboxConfig) *testbed.Pod {
	t.Helper()
	pod, err := client.TryRunPod(config, handler)
	require.NoError(t, err)
	return pod
}

func withStdin(once bool) testbed.ContainerOption {
	return func(config *runtimeapi.ContainerConfig) { config.Stdin, config.StdinOnce = true, once }
}

func feed(t *testing.T, c *testbed.Container, input string) {
	t.Helper()
	require.NoError(t, c.Attach(t.Context(), testbed.SPDY, remotecommand.StreamOptions{Stdin: strings.NewReader(input), Stdout: &bytes.Buffer{}}))
}
