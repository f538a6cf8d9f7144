// Package gvisor runs pods under a real gVisor. It is not part of CI, because gVisor takes minutes to build.
package gvisor

import (
	"fmt"
	"io"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

const handler = "gvisor"

func TestMain(m *testing.M) {
	options := []testbed.Option{testbed.Needs("gvisor")}
	if testbed.Backend() == testbed.Containerd {
		options = append(options, testbed.ServerFlags("--runtime-handlers="+handler+"=io.containerd.runsc.v1"))
	}
	testbed.Main(m, options...)
}

func runPod(t *testing.T, n *testbed.Node, options ...testbed.PodOption) *testbed.Pod {
	t.Helper()
	pod, err := n.TryRunPod(n.PodConfig(options...), handler)
	require.NoError(t, err)
	return pod
}

func runscPath(t *testing.T) string {
	t.Helper()
	path, err := exec.LookPath("runsc")
	require.NoError(t, err)
	return path
}

// get asks for a page through a port-forward.
func get(pod *testbed.Pod, protocol testbed.Protocol, port int32) (string, error) {
	conn := pod.PortForward(protocol, port)
	defer conn.Close()
	if _, err := io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n"); err != nil {
		return "", err
	}
	page, err := io.ReadAll(conn)
	return string(page), err
}

func awaitHello(t *testing.T, pod *testbed.Pod, protocol testbed.Protocol) {
	t.Helper()
	testbed.Eventually(t, "nginx to answer through a port-forward", func() error {
		if page, err := get(pod, protocol, 80); !strings.HasSuffix(page, "hello\n") {
			return fmt.Errorf("got %q and %w", page, err)
		}
		return nil
	})
}
