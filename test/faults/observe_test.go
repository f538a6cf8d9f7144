package faults

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

const (
	created  = runtimeapi.ContainerState_CONTAINER_CREATED
	running  = runtimeapi.ContainerState_CONTAINER_RUNNING
	exited   = runtimeapi.ContainerState_CONTAINER_EXITED
	ready    = runtimeapi.PodSandboxState_SANDBOX_READY
	notReady = runtimeapi.PodSandboxState_SANDBOX_NOTREADY

	killedCode = 137
	uidLabel   = "io.kubernetes.pod.uid"
)

// ctx bounds a call that must not hang. It also serves in clean-ups.
func (n node) ctx() context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), testbed.Patience)
	n.t.Cleanup(cancel)
	return ctx
}

func (n node) tryLists(ctx context.Context, labels map[string]string) ([]*runtimeapi.PodSandbox, []*runtimeapi.Container, error) {
	pods, err := n.Runtime.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{Filter: &runtimeapi.PodSandboxFilter{LabelSelector: labels}})
	if err != nil {
		return nil, nil, err
	}
	containers, err := n.Runtime.ListContainers(ctx, &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{LabelSelector: labels}})
	return pods.GetItems(), containers.GetContainers(), err
}

func (n node) lists() ([]*runtimeapi.PodSandbox, []*runtimeapi.Container) {
	n.t.Helper()
	pods, containers, err := n.tryLists(n.ctx(), nil)
	require.NoError(n.t, err)
	return pods, containers
}

func (n node) requireListed(pods, containers int) {
	n.t.Helper()
	listedPods, listedContainers := n.lists()
	require.Len(n.t, listedPods, pods)
	require.Len(n.t, listedContainers, containers)
}

// waitNotReady returns the RuntimeReady condition once it is false.
func (n node) waitNotReady() (condition *runtimeapi.RuntimeCondition) {
	n.t.Helper()
	testbed.Eventually(n.t, "RuntimeReady to be false", func() error {
		reply, err := n.Runtime.Status(n.ctx(), &runtimeapi.StatusRequest{})
		require.NoError(n.t, err, "Status never fails")
		for _, condition = range reply.GetStatus().GetConditions() {
			if condition.GetType() == runtimeapi.RuntimeReady && !condition.GetStatus() {
				return nil
			}
		}
		return fmt.Errorf("the status is %v", reply.GetStatus())
	})
	return condition
}

func (n node) waitPodNotReady(pod *testbed.Pod) {
	n.t.Helper()
	n.waitUntil("the pod to be not ready", func() bool { return pod.Status().GetState() == notReady })
}

func (n node) waitUntil(what string, condition func() bool) {
	n.t.Helper()
	testbed.Eventually(n.t, what, func() error {
		if !condition() {
			return fmt.Errorf("it has not happened")
		}
		return nil
	})
}

func (n node) pidOf(c *testbed.Container) int {
	n.t.Helper()
	reply, err := n.Runtime.ContainerStatus(n.ctx(), &runtimeapi.ContainerStatusRequest{ContainerId: c.ID, Verbose: true})
	require.NoError(n.t, err)
	var info struct{ PID int }
	require.NoError(n.t, json.Unmarshal([]byte(reply.GetInfo()["info"]), &info))
	require.NotZero(n.t, info.PID)
	return info.PID
}

func alive(pid int) bool {
	_, alive := inventory.ReadProcess(pid)
	return alive
}

func (n node) waitGone(pid int) {
	n.t.Helper()
	n.waitUntil(fmt.Sprint("the end of process ", pid), func() bool { return !alive(pid) })
}

// waitReaped outlasts a zombie, since a shim takes the time of an exit as it reaps.
func (n node) waitReaped(pid int) {
	n.t.Helper()
	n.waitUntil(fmt.Sprint("the reaping of process ", pid), func() bool { return len(inventory.Glob(fmt.Sprint("/proc/", pid))) == 0 })
}

// requireUntouched checks that a container is still that process, and can be entered.
func (n node) requireUntouched(c *testbed.Container, pid int) {
	n.t.Helper()
	require.Equal(n.t, ready, c.Pod.Status().GetState())
	require.Equal(n.t, running, c.Status().GetState())
	require.Equal(n.t, pid, n.pidOf(c))
	require.Equal(n.t, "here\n", c.Sh("echo here"))
}

// requireWorks takes a new pod through its whole life.
func (n node) requireWorks() {
	n.t.Helper()
	pod := n.RunPod()
	c := pod.Start(testbed.Shell("echo up; exec sleep 86400"))
	c.WaitOutput("up")
	c.Stop(0)
	pod.Stop()
	pod.Remove()
}

// metrics returns the server's series, by their names and labels as printed.
func (n node) metrics() map[string]float64 {
	n.t.Helper()
	request, err := http.NewRequestWithContext(n.ctx(), http.MethodGet, "http://"+metricsAddress+"/metrics", http.NoBody)
	require.NoError(n.t, err)
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	require.NoError(n.t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(n.t, err)
	values := map[string]float64{}
	for line := range strings.Lines(string(text)) {
		if fields := strings.Fields(line); len(fields) == 2 {
			values[fields[0]], _ = strconv.ParseFloat(fields[1], 64)
		}
	}
	return values
}

func requireCode(t *testing.T, code codes.Code, err error) {
	t.Helper()
	require.Equal(t, code, status.Code(err), "%v", err)
}

// inBackground starts a call. The result waits for its end.
func inBackground(call func() error) (result func() error) {
	done := make(chan error, 1)
	go func() { done <- call() }()
	return func() error { return <-done }
}

// hostPort makes portmap write firewall rules for the pod.
func hostPort(port int32) testbed.PodOption {
	return func(config *runtimeapi.PodSandboxConfig) {
		config.PortMappings = []*runtimeapi.PortMapping{{ContainerPort: 80, HostPort: port}}
	}
}

// sharedPID gives the pod a pause container on either backend.
var sharedPID = testbed.PodPID(runtimeapi.NamespaceMode_POD)

// cues lets a test and a container signal each other with no server or daemon, through files.
type cues struct {
	n   node
	dir string
}

func (n node) newCues() cues { return cues{n, n.t.TempDir()} }

// script runs a shell script that may use "await NAME", "signal NAME" and "lines FIRST LAST".
func (c cues) script(script string) testbed.ContainerOption {
	return func(config *runtimeapi.ContainerConfig) {
		testbed.Mount(c.dir, "/cues")(config)
		testbed.Shell(`await() { until [ -e /cues/$1 ]; do sleep 0.05; done; }; signal() { : >/cues/$1; }; ` + linesFunction + script)(config)
	}
}

func (c cues) signal(name string) {
	require.NoError(c.n.t, os.WriteFile(filepath.Join(c.dir, name), nil, 0o644))
}

// awaitPrinted waits for the script's "signal printed".
func (c cues) awaitPrinted() {
	c.n.t.Helper()
	testbed.Eventually(c.n.t, "the container to finish printing", func() error {
		_, err := os.Stat(filepath.Join(c.dir, "printed"))
		return err
	})
}

// padding makes a numbered line about 256 bytes long.
var (
	padding       = " " + strings.Repeat("x", 249)
	linesFunction = `lines() { seq $1 $2 | sed 's/$/` + padding + `/'; }; `
)

// numbered checks that output is whole lines 1 to last, each once and in order.
func numbered(output string, last int) error {
	next := 1
	for line := range strings.Lines(output) {
		if strings.TrimRight(line, "\r\n") != strconv.Itoa(next)+padding {
			return fmt.Errorf("where line %d belongs, the log has %.40q (%d bytes)", next, line, len(line))
		}
		next++
	}
	if next != last+1 {
		return fmt.Errorf("the log ends at line %d, not %d", next-1, last)
	}
	return nil
}

func stdoutOf(c *testbed.Container) string {
	stdout, _ := c.Output()
	return stdout
}

func (n node) waitLines(c *testbed.Container, last int) {
	n.t.Helper()
	testbed.Eventually(n.t, "each line once", func() error { return numbered(stdoutOf(c), last) })
}

func logAs(path string) testbed.ContainerOption {
	return func(config *runtimeapi.ContainerConfig) { config.LogPath = path }
}
