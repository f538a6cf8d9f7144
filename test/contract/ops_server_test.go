package contract

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// awaitUnready waits until RuntimeReady is false, with every one of the words in its message.
func awaitUnready(t *testing.T, client *testbed.Client, words ...string) {
	t.Helper()
	testbed.Eventually(t, "RuntimeReady to be false", func() error {
		response, err := client.Runtime.Status(t.Context(), &runtimeapi.StatusRequest{})
		if err != nil {
			return err
		}
		for _, condition := range response.GetStatus().GetConditions() {
			if condition.GetType() != runtimeapi.RuntimeReady || condition.GetStatus() {
				continue
			}
			for _, word := range words {
				if !strings.Contains(condition.GetMessage(), word) {
					return fmt.Errorf("%q is not in %v", word, condition)
				}
			}
			return nil
		}
		return fmt.Errorf("status: %v", response.GetStatus())
	})
}

func TestServerStartsBeforeItsDaemon(t *testing.T) {
	n := testbed.Use(t)
	daemon := testbed.ContainerdSocket
	if testbed.IsDocker() {
		daemon = testbed.DockerSocket
	}
	late := filepath.Join(t.TempDir(), "late.sock")
	server := n.LaunchServer("--"+testbed.Backend()+"-endpoint=unix://"+late, "--allow-other-cri-pods")

	awaitUnready(t, server.Client, testbed.Backend()+" is unavailable", late)
	version, err := server.Runtime.Version(t.Context(), &runtimeapi.VersionRequest{})
	require.NoError(t, err)
	assert.Equal(t, testbed.Backend(), version.GetRuntimeName())
	_, err = server.Runtime.ListPodSandbox(t.Context(), &runtimeapi.ListPodSandboxRequest{})
	assert.Equal(t, codes.Unavailable, status.Code(err), "an empty list would tell kubelet that its pods are gone")

	require.NoError(t, os.Symlink(daemon, late))
	server.WaitReady()
	assert.Equal(t, "up\n", server.RunPod().RunToExit(testbed.Command("echo", "up")).Stdout)
}

// A server empties its part of the run directory as it starts.
func TestServersShareARunDirectory(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	n.Server.Reconfigure("--allow-other-cri-pods")
	container := n.RunPod().Start()
	require.Equal(t, "first\n", container.Sh("echo first"))
	// Stand-ins for the FIFOs of an exec that is just starting.
	scratchDirs, err := filepath.Glob("/run/criserver/*/scratch")
	require.NoError(t, err)
	assert.Equal(t, testbed.IsDocker(), len(scratchDirs) == 0)
	for _, dir := range scratchDirs {
		require.NoError(t, os.WriteFile(dir+"/in-use", nil, 0o600))
	}

	require.Equal(t, "second\n", n.NewServer("--allow-other-cri-pods").RunPod().Start().Sh("echo second"))
	for _, dir := range scratchDirs {
		assert.NoError(t, os.Remove(dir+"/in-use"))
	}
	assert.Equal(t, "first\n", container.Sh("echo first"))
	assert.Equal(t, runtimeapi.PodSandboxState_SANDBOX_READY, container.Pod.Status().GetState())
}

func TestSIGTERMDrainsCallsAndLeavesPods(t *testing.T) {
	n := testbed.Use(t)
	shared := t.TempDir()
	container := n.RunPod().Start(testbed.Mount(shared, "/shared"))
	started := container.Status().GetStartedAt()

	exec := func(name, script string) <-chan error {
		done := make(chan error, 1)
		go func() {
			_, err := n.Runtime.ExecSync(t.Context(), &runtimeapi.ExecSyncRequest{
				ContainerId: container.ID, Cmd: []string{"sh", "-c", "touch /shared/" + name + "; " + script},
			})
			done <- err
		}()
		testbed.Eventually(t, "the exec to start", func() error {
			_, err := os.Stat(filepath.Join(shared, name))
			return err
		})
		return done
	}
	short := exec("short", "until [ -e /shared/go ]; do sleep 0.05; done")
	endless := exec("endless", "sleep 86400")

	logged := len(n.Server.Log())
	n.Server.Signal(syscall.SIGTERM)
	testbed.Eventually(t, "the drain to begin", func() error {
		if log := n.Server.Log()[logged:]; !strings.Contains(log, "Stopping") {
			return fmt.Errorf("log: %s", log)
		}
		return nil
	})
	require.NoError(t, os.WriteFile(filepath.Join(shared, "go"), nil, 0o600))
	require.NoError(t, <-short, "a call in flight finishes")
	require.Error(t, <-endless, "the drain is bounded")

	n.Server.Restart()
	assert.Equal(t, runtimeapi.ContainerState_CONTAINER_RUNNING, container.Status().GetState())
	assert.Equal(t, started, container.Status().GetStartedAt())
}

func TestConfigzIsTheEffectiveConfiguration(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	dir := t.TempDir()
	const address, secret = "127.0.0.1:19344", "c2VjcmV0OnNlY3JldA=="
	credentials, file := filepath.Join(dir, "login.json"), filepath.Join(dir, "config.yaml")
	require.NoError(t, os.WriteFile(credentials, []byte(`{"auths": {"registry.test": {"auth": "`+secret+`"}}}`), 0o600))
	require.NoError(t, os.WriteFile(file, []byte("\ufeffpause: always\r\ncni-timeout: '45s' \r\nimage-credentials-file: "+credentials+"\r\n"), 0o600))
	n.LaunchServer("--config="+file, "--pause=auto", "--metrics-bind-addr="+address)

	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+address+"/configz", http.NoBody)
	require.NoError(t, err)
	response, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(t, err)

	assert.Equal(t, "application/json", response.Header.Get("Content-Type"))
	assert.NotContains(t, string(body), secret)
	var served map[string]json.RawMessage
	require.NoError(t, json.Unmarshal(body, &served))
	assert.JSONEq(t, `"auto"`, string(served["pause"]))
	assert.JSONEq(t, `"45s"`, string(served["cni-timeout"]))

	require.NoError(t, os.WriteFile(file, body, 0o600))
	assert.JSONEq(t, string(body), n.MustRun("criserver", "config", "--config", file, "--output=json"))
}

func TestJSONLogNamesPodAndContainer(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	server := n.NewServer("--log-format=json", "--allow-other-cri-pods", "--hairpin-mode=none")
	pod := server.RunPod()
	container := pod.Start()

	var pods, containers []string
	for line := range strings.Lines(server.Log()) {
		var record struct{ Time, Level, Msg, Pod, Container string }
		require.NoError(t, json.Unmarshal([]byte(line), &record), line)
		assert.NotEmpty(t, record.Level, line)
		pods, containers = append(pods, record.Pod), append(containers, record.Container)
	}
	assert.Contains(t, strings.Join(pods, " "), pod.Config.GetMetadata().GetName())
	assert.Contains(t, strings.Join(containers, " "), container.Config.GetMetadata().GetName())
	assert.Contains(t, server.Log(), "--hairpin-mode has no effect")
}
