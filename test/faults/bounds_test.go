package faults

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/client-go/tools/remotecommand"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

// The limits that docs/reliability.md states.
const (
	maxMessage    = 16 << 20
	maxAccounts   = 10 << 20
	maxName       = 512
	maxTokens     = 1000
	tokenLifetime = time.Minute
)

func TestStreamTokens(t *testing.T) {
	n := node{testbed.Use(t), t}
	server := n.NewServer()
	c := server.RunPod().Start()
	issue := func() (string, error) {
		reply, err := server.Runtime.Exec(n.ctx(), &runtimeapi.ExecRequest{ContainerId: c.ID, Cmd: []string{"true"}, Stdout: true})
		return reply.GetUrl(), err
	}
	urls := make([]string, maxTokens)
	for i := range urls {
		var err error
		urls[i], err = issue()
		require.NoError(t, err)
	}
	issued := time.Now()
	requireCode(t, codes.ResourceExhausted, errorOf(issue()))

	options := remotecommand.StreamOptions{Stdout: io.Discard}
	require.NoError(t, testbed.Stream(n.ctx(), testbed.SPDY, urls[0], options))
	require.ErrorContains(t, testbed.Stream(n.ctx(), testbed.SPDY, urls[0], options), "used or expired")
	require.NoError(t, errorOf(issue()), "a used token makes room")
	c.Pod.Remove()
	answer := func(url string) string {
		response, err := http.Get(url)
		require.NoError(t, err)
		defer response.Body.Close()
		text, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		return string(text)
	}
	require.NotContains(t, answer(urls[1]), "used or expired")

	// The other tests run while the tokens age. Asking uses a token up, so each is asked for once.
	t.Parallel()
	time.Sleep(time.Until(issued.Add(tokenLifetime + 5*time.Second)))
	assert.Contains(t, answer(urls[2]), "used or expired")
}

func annotated(bytes int) testbed.PodOption {
	return func(config *runtimeapi.PodSandboxConfig) { config.Annotations["large"] = strings.Repeat("x", bytes) }
}

func TestRequestSizeLimit(t *testing.T) {
	n := use(t)
	requireCode(t, codes.ResourceExhausted, errorOf(n.runPod(n.ctx(), n.PodConfig(annotated(maxMessage)))))
	pod := n.RunPod(annotated(maxMessage / 2))
	n.Server.Restart()
	assert.Len(t, pod.Status().GetAnnotations()["large"], maxMessage/2)
}

func TestExecOutputLimit(t *testing.T) {
	n := use(t)
	result := n.RunPod().Start().Exec("sh", "-c", "head -c 20000000 /dev/zero; echo last >&2; exit 3")
	assert.Equal(t, 3, result.ExitCode)
	assert.Equal(t, "last\n", result.Stderr)
	assert.InDelta(t, maxMessage-1<<20, len(result.Stdout), 4<<10)
}

func TestNamesAndLogPathsLeadNoWriteOutside(t *testing.T) {
	n := use(t)
	outside := t.TempDir()
	climb := strings.Repeat("../", 12) + outside[1:] + "/escaped"

	pod := n.RunPod(func(config *runtimeapi.PodSandboxConfig) {
		config.Metadata.Name, config.Metadata.Namespace, config.Metadata.Uid = climb, climb, climb
	})
	result := pod.RunToExit(testbed.Command("echo", "inside"), func(config *runtimeapi.ContainerConfig) { config.Metadata.Name = climb })
	assert.Equal(t, "inside\n", result.Stdout)

	logs := pod.Config.GetLogDirectory()
	require.NoError(t, os.Symlink(outside, filepath.Join(logs, "directory-link")))
	require.NoError(t, os.Symlink(filepath.Join(outside, "escaped"), filepath.Join(logs, "file-link")))
	for _, path := range []string{climb, outside + "/escaped", "directory-link/escaped", "file-link"} {
		_, err := pod.TryStart(testbed.Command("echo", "outside"), logAs(path))
		assert.Equal(t, codes.InvalidArgument, status.Code(err), "%s: %v", path, err)
		assert.ErrorContains(t, err, "log_path")
	}
	assert.Empty(t, inventory.Glob(outside+"/*"))

	_, err := pod.TryStart(func(config *runtimeapi.ContainerConfig) { config.Metadata.Name = strings.Repeat("n", maxName+1) })
	requireCode(t, codes.InvalidArgument, err)
	assert.ErrorContains(t, err, fmt.Sprint(maxName))
}

func TestOddAccountFilesInAnImage(t *testing.T) {
	n := use(t)
	pod := n.RunPod()
	onHost := filepath.Join(t.TempDir(), "passwd")
	n.write(onHost, []byte("guest:x:4242:4242::/:/bin/sh\n"))
	images := 0
	start := func(files map[string]testbed.File) (*testbed.Container, error) {
		images++
		image := n.Registry.Push(fmt.Sprint("accounts:", images), testbed.ImageSpec{Files: files})
		return pod.TryStart(testbed.Image(image.Ref), testbed.Command("id", "-u"), func(config *runtimeapi.ContainerConfig) {
			config.Linux.SecurityContext.RunAsUsername = "guest"
		})
	}

	for _, refused := range []struct {
		path    string
		file    testbed.File
		message string
	}{
		{"/etc/passwd", testbed.File{Symlink: onHost}, "guest"},
		{"/etc/passwd", testbed.File{Symlink: "../../../../../../../../../.." + onHost}, "guest"},
		{"/etc/passwd", testbed.File{Symlink: "passwd"}, "/etc/passwd"},
		{"/etc/passwd", testbed.File{FIFO: true}, "not a regular file"},
		{"/etc/group", testbed.File{FIFO: true}, "not a regular file"},
		{"/etc/passwd", testbed.File{Content: strings.Repeat("#\n", maxAccounts/2+1)}, "limit"},
	} {
		_, err := start(map[string]testbed.File{refused.path: refused.file})
		assert.Equal(t, codes.InvalidArgument, status.Code(err), "%v", err)
		assert.ErrorContains(t, err, refused.message)
	}

	// A link is followed within the image.
	c, err := start(map[string]testbed.File{"/etc/passwd": {Symlink: onHost}, onHost: {Content: "guest:x:1234:1234::/:/bin/sh\n"}})
	require.NoError(t, err)
	c.WaitExit()
	assert.Equal(t, "1234\n", stdoutOf(c))
}
