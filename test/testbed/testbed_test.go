package testbed_test

import (
	"bytes"
	"context"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/tools/remotecommand"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestNodeIsPrivate(t *testing.T) {
	n := testbed.Use(t)
	assert.Equal(t, 1, os.Getppid(), "the tests are children of the node's init")
	assert.Empty(t, n.MustRun("ip", "route", "show", "default"), "no route leads off the node")
	assert.Regexp(t, `^(\d+:[^:]*:/(init)?\n)+$`, n.Run("cat", "/proc/self/cgroup").Stdout)
}

func TestPushedImageRuns(t *testing.T) {
	n := testbed.Use(t)
	image := n.Registry.Push("testbed/files:1", testbed.ImageSpec{
		Files:  map[string]testbed.File{"/a/b": {Content: "text\n"}, "/link": {Symlink: "a/b"}},
		Config: testbed.ImageConfig{Cmd: []string{"sh", "-c", "cat /link; id -u >&2; exit 3"}, User: "www-data"},
	})
	result := n.RunPod().RunToExit(testbed.Image(image.Ref), testbed.Command())
	assert.Equal(t, testbed.Result{Stdout: "text\n", Stderr: "33\n", ExitCode: 3}, result)
	assert.Equal(t, 1, n.Registry.Downloads(image.Layer))
}

func TestStalledDownloadResumes(t *testing.T) {
	n := testbed.Use(t)
	image := n.Registry.Push("testbed/stalled:1", testbed.ImageSpec{Scratch: true})
	release := n.Registry.Stall(image.Layer)
	pulled := make(chan error, 1)
	go func() { pulled <- pull(t.Context(), n, image.Ref, nil) }()
	testbed.Eventually(t, "the download", func() error {
		if n.Registry.ActiveDownloads(image.Layer) == 0 {
			return io.ErrNoProgress
		}
		return nil
	})
	require.Empty(t, pulled)
	release()
	require.NoError(t, <-pulled)
}

func TestRegistryLogins(t *testing.T) {
	n := testbed.Use(t)
	password := &runtimeapi.AuthConfig{Username: testbed.Username, Password: testbed.Password}
	for name, login := range map[string]struct {
		host string
		auth *runtimeapi.AuthConfig
	}{
		"basic":    {testbed.BasicAuthHost, password},
		"bearer":   {testbed.BearerAuthHost, password},
		"identity": {testbed.BearerAuthHost, &runtimeapi.AuthConfig{IdentityToken: testbed.IdentityToken}},
	} {
		ref := n.Registry.Push("testbed/login:"+name, testbed.ImageSpec{Scratch: true}).On(login.host)
		assert.Error(t, pull(t.Context(), n, ref, nil), name)
		assert.NoError(t, pull(t.Context(), n, ref, login.auth), name)
	}
}

func pull(ctx context.Context, n *testbed.Node, ref string, auth *runtimeapi.AuthConfig) error {
	_, err := n.Images.PullImage(ctx, &runtimeapi.PullImageRequest{Image: &runtimeapi.ImageSpec{Image: ref}, Auth: auth})
	return err
}

func TestStreamClients(t *testing.T) {
	n := testbed.Use(t)
	pod, err := n.TryRunPod(n.PodConfig(), testbed.CrunHandler)
	require.NoError(t, err)
	web := pod.Start(testbed.Image(testbed.NginxImage), testbed.Command())
	web.Sh("until wget -q -O- 127.0.0.1; do sleep 0.1; done")
	for _, protocol := range testbed.Protocols {
		var out bytes.Buffer
		code, err := web.StreamExec(t.Context(), protocol, remotecommand.StreamOptions{Stdin: strings.NewReader("ping\n"), Stdout: &out}, "sh", "-c", "head -n 1; exit 7")
		require.NoError(t, err, protocol)
		assert.Equal(t, 7, code, protocol)
		assert.Equal(t, "ping\n", out.String(), protocol)

		conn := pod.PortForward(protocol, 80)
		_, err = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
		require.NoError(t, err, protocol)
		reply, err := io.ReadAll(conn)
		require.NoError(t, err, protocol)
		assert.Contains(t, string(reply), "\r\n\r\nhello\n", protocol)

		_, err = io.ReadAll(pod.PortForward(protocol, 81))
		assert.ErrorContains(t, err, "refused", protocol)
	}
}

func TestDisturbancesEndWithTheirTest(t *testing.T) {
	for name, disturb := range map[string]func(*testbed.Node){
		"kill the server":        func(n *testbed.Node) { n.Server.Kill() },
		"stop the daemon":        func(n *testbed.Node) { n.Daemon.Stop() },
		"freeze the daemon":      func(n *testbed.Node) { n.Daemon.Freeze() },
		"reconfigure the daemon": func(n *testbed.Node) { n.Daemon.Reconfigure(testbed.DaemonConfig{Flags: []string{"--log-level=warn"}}) },
	} {
		t.Run(name, func(t *testing.T) {
			n := testbed.Use(t)
			n.RunPod()
			disturb(n)
		})
		n := testbed.Use(t)
		n.Server.WaitReady()
		assert.Empty(t, n.Crictl("pods", "--quiet"), name)
	}
}
