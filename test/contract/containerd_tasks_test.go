package contract

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	imagename "github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// containerdProcesses returns the PIDs of a container's main process and of its shim.
func containerdProcesses(t *testing.T, n *testbed.Node, id string) (task, shim int) {
	t.Helper()
	for line := range strings.Lines(n.Ctr("tasks", "ls")) {
		if fields := strings.Fields(line); fields[0] == id {
			task, _ = strconv.Atoi(fields[1])
		}
	}
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", task))
	require.NoError(t, err)
	shim, err = strconv.Atoi(strings.Fields(string(stat))[3])
	require.NoError(t, err)
	return task, shim
}

func containerdWaitGone(t *testing.T, pid int) {
	t.Helper()
	testbed.Eventually(t, "the process to end", func() error {
		if syscall.Kill(pid, 0) == nil {
			return errors.New("it runs")
		}
		return nil
	})
}

func TestContainerdPodSharesOneShimThatLeavesWithItsLastContainer(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker manages its own shims")
	n := testbed.Use(t)
	n.Server.Reconfigure("--pause=minimal") // A pause container would keep the shim.
	pod := n.RunPod()
	first, second := pod.Start(), pod.Start()
	_, shim := containerdProcesses(t, n, first.ID)
	_, secondShim := containerdProcesses(t, n, second.ID)
	assert.Equal(t, shim, secondShim)

	// The shim works in the first container's bundle, which now goes.
	first.Remove()
	n.Containerd.Restart()
	assert.Equal(t, "alive\n", second.Sh("echo alive"))
	assert.Equal(t, "third\n", pod.RunToExit(testbed.Shell("echo third")).Stdout)
	second.Remove()
	containerdWaitGone(t, shim)

	// Like init containers, each starts while the shim of the one before is leaving.
	for i := range 20 {
		assert.Equal(t, i, pod.RunToExit(testbed.Shell(fmt.Sprint("exit ", i))).ExitCode)
	}
}

func TestContainerdDeletesAPodsLastTasksTogether(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker deletes its own tasks")
	n := testbed.Use(t)
	for range 5 {
		pod := n.RunPod(testbed.PodPID(runtimeapi.NamespaceMode_POD))
		pod.Start()
		_, shim := containerdProcesses(t, n, pod.Start().ID)
		pod.Stop()
		pod.Remove()
		containerdWaitGone(t, shim)
	}
}

// containerd 1.7 and later delete ended tasks when they start, and keep no exit status.
func TestContainerdExitWhileTheDaemonIsDownKeepsItsCode(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker manages its own tasks")
	for _, restartServer := range []bool{false, true} {
		t.Run(fmt.Sprint("server restarted=", restartServer), func(t *testing.T) {
			n := testbed.Use(t)
			dir := t.TempDir()
			container := n.RunPod().Start(testbed.Mount(dir, "/signal"), testbed.Shell("until [ -e /signal/go ]; do sleep 0.05; done; echo last; exit 7"))
			task, _ := containerdProcesses(t, n, container.ID)
			n.Containerd.Kill()
			if restartServer {
				n.Server.Kill()
			}
			before := time.Now()
			require.NoError(t, os.WriteFile(filepath.Join(dir, "go"), nil, 0o600))
			containerdWaitGone(t, task)
			if restartServer {
				n.Server.Start()
			}
			testbed.Eventually(t, "the server to note the exit", func() error {
				if n.MustRun("find", n.Server.Root, "-path", "*"+container.ID+"/*", "-name", "exit.json") == "" {
					return errors.New("no note")
				}
				return nil
			})
			after := time.Now()
			n.Containerd.Start()
			n.WaitReady()

			exited := container.WaitExit()
			assert.EqualValues(t, 7, exited.GetExitCode())
			assert.WithinRange(t, time.Unix(0, exited.GetFinishedAt()), before, after)
			stdout, _ := container.Output()
			assert.Equal(t, "last\n", stdout)
		})
	}
}

func TestContainerdDeadShimEndsItsContainers(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker manages its own shims")
	n := testbed.Use(t)
	pod := n.RunPod()
	first, second := pod.Start(), pod.Start()
	pause := n.WaitPause(pod)
	task, shim := containerdProcesses(t, n, first.ID)
	require.NoError(t, syscall.Kill(shim, syscall.SIGKILL))
	for _, container := range []*testbed.Container{first, second} {
		exited := container.WaitExit()
		assert.NotZero(t, exited.GetExitCode())
		assert.NotEqual(t, "OOMKilled", exited.GetReason())
	}
	containerdWaitGone(t, task)
	containerdWaitGone(t, pause)
	assert.Equal(t, "again\n", pod.RunToExit(testbed.Shell("echo again")).Stdout)
}

// A file size limit makes the shim's write fail as a full disk would, after which it copies no more.
func TestContainerdOutputGoesOnAfterTheShimFailsToWrite(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "under Docker the shim writes no spool")
	n := testbed.Use(t)
	dir := t.TempDir()
	container := n.RunPod().Start(testbed.Mount(dir, "/signal"),
		testbed.Shell("until [ -e /signal/go ]; do sleep 0.05; done; seq 200000; echo finished"))
	_, shim := containerdProcesses(t, n, container.ID)
	n.MustRun("prlimit", "--pid", strconv.Itoa(shim), "--fsize=65536")
	require.NoError(t, os.WriteFile(filepath.Join(dir, "go"), nil, 0o600))
	assert.Zero(t, container.WaitExit().GetExitCode())
	stdout, _ := container.Output()
	assert.True(t, strings.HasSuffix(stdout, "199999\n200000\nfinished\n"))
}

func TestContainerdUnpacksAnImageForTheHandlersSnapshotter(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker has one snapshotter for all handlers")
	n := testbed.Use(t)
	dir := t.TempDir()
	settings := filepath.Join(dir, "config.yaml")
	require.NoError(t, os.WriteFile(settings, []byte("runtime-handlers:\n  copying: {snapshotter: native}\n  broken: {snapshotter: absent}\n"), 0o600))
	// The node's server gets its handlers by a flag, which would win over the file.
	const name, socket = "criserver-handlers", "/run/criserver-handlers/criserver.sock"
	server := n.Connect(socket)
	n.StartProcess(name, func(ctx context.Context) error {
		_, err := server.Runtime.ListContainers(ctx, &runtimeapi.ListContainersRequest{})
		return err
	}, "criserver", "--config="+settings, "--backend=containerd", "--containerd-namespace="+name, "--container-runtime-endpoint=unix://"+socket,
		"--root-directory=/var/lib/"+name, "--cni-cache-dir=/var/lib/cni-"+name, "--cni-bin-dir="+testbed.CNIBinDir, "--allow-other-cri-pods")
	ctr := func(args ...string) string {
		return n.MustRun("ctr", append([]string{"--namespace=" + name}, args...)...)
	}

	tag, err := imagename.NewTag("localhost/imported:1")
	require.NoError(t, err)
	archive := filepath.Join(dir, "image.tar")
	image := n.Registry.Push("never-pulled:1", testbed.ImageSpec{Files: map[string]testbed.File{"/greeting": {Content: "hello\n"}}})
	require.NoError(t, tarball.WriteToFile(archive, tag, image.Image))
	ctr("images", "import", "--no-unpack", archive)

	for handler, snapshotter := range map[string]string{"": "overlayfs", "copying": "native"} {
		pod, err := server.TryRunPod(server.PodConfig(), handler)
		require.NoError(t, err)
		container := pod.Start(testbed.Image(tag.String()))
		assert.Equal(t, "hello\n", container.Sh("cat /greeting"))
		// The pause image is pulled and unpacked in the background, under a lease of its own.
		n.WaitPauseIn(name, pod)
		snapshots := ctr("snapshots", "--snapshotter="+snapshotter, "ls")
		assert.Contains(t, snapshots, container.ID)
		assert.Contains(t, snapshots, pod.ID)
	}
	_, err = server.TryRunPod(server.PodConfig(), "broken")
	require.ErrorContains(t, err, "broken")
	assert.NotContains(t, ctr("leases", "ls"), "criserver")
}

func TestContainerdFreesThePullOfAKilledServer(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker holds the leases of its own pulls")
	n := testbed.Use(t)
	image := n.Registry.Push("killed-pull:1", testbed.ImageSpec{Files: map[string]testbed.File{"/large": {Content: strings.Repeat("x", 1<<20)}}})
	release := n.Registry.Stall(image.Layer)
	pulled := make(chan error, 1)
	go func() {
		_, err := n.Images.PullImage(t.Context(), &runtimeapi.PullImageRequest{Image: &runtimeapi.ImageSpec{Image: image.Ref}})
		pulled <- err
	}()
	testbed.Eventually(t, "the download to begin", func() error {
		if n.Registry.ActiveDownloads(image.Layer) == 0 {
			return errors.New("no download")
		}
		return nil
	})
	require.Contains(t, n.Ctr("leases", "ls"), "criserver")
	n.Server.Kill()
	require.Error(t, <-pulled)
	release()
	n.Server.Start()
	testbed.Eventually(t, "the lease and the unfinished layer to go", func() error {
		left := n.Ctr("leases", "ls") + n.Ctr("snapshots", "ls") + n.Ctr("content", "active")
		if strings.Contains(left, "criserver") || strings.Contains(left, "extract-") || strings.Contains(left, image.Layer) {
			return errors.New(left)
		}
		return nil
	})
}
