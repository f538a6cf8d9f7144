package faults

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

// startUpFacts are the answers without which kubelet does not start.
type startUpFacts struct {
	name, version, imageDir string
	driver                  runtimeapi.CgroupDriver
}

func (n node) startUpFacts(client *testbed.Client) startUpFacts {
	n.t.Helper()
	version, err := client.Runtime.Version(n.ctx(), &runtimeapi.VersionRequest{})
	require.NoError(n.t, err)
	config, err := client.Runtime.RuntimeConfig(n.ctx(), &runtimeapi.RuntimeConfigRequest{})
	require.NoError(n.t, err)
	filesystems, err := client.Images.ImageFsInfo(n.ctx(), &runtimeapi.ImageFsInfoRequest{})
	require.NoError(n.t, err)
	require.NotEmpty(n.t, filesystems.GetImageFilesystems())
	imageDir := filesystems.GetImageFilesystems()[0].GetFsId().GetMountpoint()
	require.DirExists(n.t, imageDir)
	return startUpFacts{version.GetRuntimeName(), version.GetRuntimeVersion(), imageDir, config.GetLinux().GetCgroupDriver()}
}

func TestDaemonNeverStarted(t *testing.T) {
	n := use(t)
	absent := fmt.Sprintf("--%s-endpoint=unix:///run/absent.sock", testbed.Backend())

	told := n.LaunchServer(absent, "--cgroup-driver=systemd")
	facts := n.startUpFacts(told.Client)
	assert.Equal(t, runtimeapi.CgroupDriver_SYSTEMD, facts.driver)
	assert.Equal(t, testbed.Backend(), facts.name)
	assert.NotEmpty(t, facts.version)
	requireCode(t, codes.Unavailable, errorOf(told.Runtime.ListPodSandbox(n.ctx(), &runtimeapi.ListPodSandboxRequest{})))

	// The driver is Docker's to choose, so it is not guessed. On containerd it is ours.
	untold := n.LaunchServer(absent)
	requireCode(t, onBackend(codes.Unavailable, codes.OK), errorOf(untold.Runtime.RuntimeConfig(n.ctx(), &runtimeapi.RuntimeConfigRequest{})))

	require.NoError(t, os.Symlink(onBackend(testbed.DockerSocket, testbed.ContainerdSocket), "/run/absent.sock"))
	t.Cleanup(func() { assert.NoError(t, os.Remove("/run/absent.sock")) })
	untold.WaitReady()
	assert.Equal(t, n.startUpFacts(n.Client), n.startUpFacts(untold.Client))
}

func TestDaemonAway(t *testing.T) {
	for _, fault := range []struct {
		name          string
		leave         func(*testbed.Process)
		restartServer bool
		onlySlow      bool
	}{
		{"stopped", (*testbed.Process).Stop, false, false},
		{"killed", (*testbed.Process).Kill, false, false},
		{"frozen", (*testbed.Process).Freeze, false, true},
		{"stopped, and the server restarted", (*testbed.Process).Stop, true, false},
	} {
		t.Run(fault.name, func(t *testing.T) {
			n := use(t)
			cues := n.newCues()
			pod := n.RunPod()
			steady := pod.Start(cues.script("lines 1 10; await go; lines 11 20; signal printed; exec sleep 86400"))
			ending := pod.Start(cues.script("await go; exit 42"))
			n.waitLines(steady, 10)
			facts, ip, steadyPID, endingPID := n.startUpFacts(n.Client), pod.IP(), n.pidOf(steady), n.pidOf(ending)
			logged := len(n.Server.Log())
			stopWatching := n.watchLists(steady)

			fault.leave(&n.Daemon.Process)
			// This call is under way before the server can know.
			config := pod.ContainerConfig()
			var late *testbed.Container
			create := inBackground(func() (err error) {
				late, err = n.createContainer(n.ctx(), pod, config)
				return err
			})
			if !fault.onlySlow {
				requireCode(t, codes.Unavailable, create())
			}
			if fault.restartServer {
				n.Server.Kill()
				n.Server.Start()
			}
			condition := n.waitNotReady()
			assert.NotEmpty(t, condition.GetReason())
			assert.Contains(t, condition.GetMessage(), testbed.Backend())
			assert.Equal(t, facts, n.startUpFacts(n.Client))
			n.requireUnavailable(steady)

			earliest := time.Now()
			cues.signal("go")
			n.waitReaped(endingPID)
			cues.awaitPrinted()
			// The gap goes on, so that the time of the exit differs from that of the daemon's return.
			time.Sleep(time.Second)
			latest := time.Now()
			n.Daemon.Start()
			returned := time.Now()
			n.WaitReady()
			t.Log("ready again after", time.Since(returned))

			if fault.onlySlow {
				require.NoError(t, create())
				late.Remove()
			}
			end := ending.WaitExit()
			assert.EqualValues(t, 42, end.GetExitCode())
			assert.WithinRange(t, time.Unix(0, end.GetFinishedAt()), earliest, latest)
			n.requireUntouched(steady, steadyPID)
			assert.Equal(t, ip, pod.IP())
			n.waitLines(steady, 20)
			n.requireListed(1, 2)
			require.NoError(t, stopWatching())
			log := n.Server.Log()[logged:]
			assert.LessOrEqual(t, strings.Count(log, "\n"), 12, log)
		})
	}
}

func (n node) requireUnavailable(c *testbed.Container) {
	n.t.Helper()
	ctx, pod, image := n.ctx(), c.Pod, c.Config.GetImage()
	for name, err := range map[string]error{
		"ListPodSandbox":           errorOf(n.Runtime.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{})),
		"ListContainers":           errorOf(n.Runtime.ListContainers(ctx, &runtimeapi.ListContainersRequest{})),
		"ListImages":               errorOf(n.Images.ListImages(ctx, &runtimeapi.ListImagesRequest{})),
		"ImageStatus":              errorOf(n.Images.ImageStatus(ctx, &runtimeapi.ImageStatusRequest{Image: image})),
		"PullImage":                errorOf(n.Images.PullImage(ctx, &runtimeapi.PullImageRequest{Image: image})),
		"RemoveImage":              errorOf(n.Images.RemoveImage(ctx, &runtimeapi.RemoveImageRequest{Image: image})),
		"RunPodSandbox":            errorOf(n.runPod(ctx, n.PodConfig())),
		"StopPodSandbox":           n.stopPod(ctx, pod.ID),
		"RemovePodSandbox":         n.removePod(ctx, pod.ID),
		"CreateContainer":          errorOf(n.createContainer(ctx, pod, pod.ContainerConfig())),
		"StartContainer":           n.startContainer(ctx, c.ID),
		"StopContainer":            n.stopContainer(ctx, c.ID, 0),
		"RemoveContainer":          n.removeContainer(ctx, c.ID),
		"UpdateContainerResources": n.limitMemory(ctx, c.ID, 64<<20),
		"ContainerStatus":          errorOf(n.containerStatus(ctx, c.ID)),
		"ExecSync":                 errorOf(n.Runtime.ExecSync(ctx, &runtimeapi.ExecSyncRequest{ContainerId: c.ID, Cmd: []string{"true"}})),
	} {
		assert.Equal(n.t, codes.Unavailable, status.Code(err), "%s: %v", name, err)
	}
}

// watchLists polls as kubelet does. Each answer must be Unavailable, or show the container running in its ready pod.
func (n node) watchLists(c *testbed.Container) (stop func() error) {
	ctx, cancel := context.WithCancel(context.Background())
	n.t.Cleanup(cancel)
	result := inBackground(func() error {
		for ; ; time.Sleep(20 * time.Millisecond) {
			pods, containers, err := n.tryLists(ctx, nil)
			switch {
			case ctx.Err() != nil:
				return nil
			case status.Code(err) == codes.Unavailable:
				continue
			case err != nil:
				return err
			}
			if findByID(pods, c.Pod.ID) == nil || findByID(pods, c.Pod.ID).GetState() != ready || findByID(containers, c.ID).GetState() != running {
				return fmt.Errorf("the lists do not show container %s running in a ready pod:\n%v\n%v", c.ID, pods, containers)
			}
		}
	})
	return func() error {
		cancel()
		return result()
	}
}

func findByID[T interface{ GetId() string }](items []T, id string) (found T) {
	for _, item := range items {
		if item.GetId() == id {
			return item
		}
	}
	return found
}

// withOwnData keeps a daemon away from the node's images and database.
func withOwnData(daemon *testbed.Daemon, dockerd bool, dir string, config testbed.DaemonConfig) {
	if dockerd {
		config.Flags = []string{"--data-root", filepath.Join(dir, "docker")}
	} else {
		config.Flags = []string{"--root", filepath.Join(dir, "containerd")}
	}
	daemon.Reconfigure(config)
}

func TestDaemonReplacedByAnotherVersion(t *testing.T) {
	n := use(t)
	dir := t.TempDir()
	install := func(stack string) {
		withOwnData(n.Containerd, false, dir, testbed.DaemonConfig{Stack: stack})
		if testbed.IsDocker() {
			withOwnData(n.Dockerd, true, dir, testbed.DaemonConfig{Stack: stack, ClassicImageStore: true})
		}
	}
	install(testbed.Debian)
	cues := n.newCues()
	pod := n.RunPod()
	c := pod.Start(cues.script("lines 1 10; await go; lines 11 20; await end; exit 7"))
	n.waitLines(c, 10)
	old, pid, serverPID := n.startUpFacts(n.Client), n.pidOf(c), n.Server.Pid()
	stopWatching := n.watchLists(c)

	install(testbed.Latest)
	assert.NotEqual(t, old.version, n.startUpFacts(n.Client).version)
	assert.Equal(t, serverPID, n.Server.Pid())
	n.requireUntouched(c, pid)
	require.NoError(t, stopWatching())
	cues.signal("go")
	n.waitLines(c, 20)
	cues.signal("end")
	assert.EqualValues(t, 7, c.WaitExit().GetExitCode())
	n.requireWorks()
	pod.Stop()
	pod.Remove()
}

// Without live-restore, pods die with Docker. Nothing dies with containerd, so there they are killed in its absence.
func TestPodsThatDiedWithTheDaemon(t *testing.T) {
	for name, leave := range map[string]func(*testbed.Process){"stopped": (*testbed.Process).Stop, "killed": (*testbed.Process).Kill} {
		t.Run(name, func(t *testing.T) {
			n := use(t)
			if testbed.IsDocker() {
				n.Daemon.Reconfigure(testbed.DaemonConfig{NoLiveRestore: true})
			}
			pod := n.RunPod(sharedPID, hostPort(8080))
			c := pod.Start(testbed.Shell(`trap "exit 1" TERM; echo up; sleep 86400 & wait`))
			c.WaitOutput("up")
			require.Len(t, inventory.Leases(), 1)

			leave(&n.Daemon.Process)
			n.waitNotReady()
			if !testbed.IsDocker() {
				n.killShimsAndContainers()
			}
			n.Daemon.Start()
			n.WaitReady()

			n.waitPodNotReady(pod)
			assert.NotZero(t, c.WaitExit().GetExitCode())
			n.waitUntil("the address and the port to be released", func() bool { return len(inventory.Leases())+len(inventory.HostPortRules(n.Node)) == 0 })
			n.requireListed(1, 1)
			n.requireWorks()
		})
	}
}

// Reading an image's accounts takes a container on Docker, and a snapshot on containerd.
func TestDaemonKilledWhileAnImageIsRead(t *testing.T) {
	n := use(t)
	steps, pod := n.intercept(), n.RunPod()
	image := n.Registry.Push("half-read:1", testbed.ImageSpec{}).Ref
	n.Pull(image)
	config := pod.ContainerConfig(testbed.Image(image))
	released := make(chan struct{})
	var caught atomic.Bool
	steps.set(func(s step) error {
		if s.Done || !slices.Contains([]string{"DELETE /containers/ID", "Snapshots/Remove", "Leases/Delete"}, s.Name) {
			return nil
		}
		caught.Store(true)
		<-released
		return errors.New("the daemon is dead")
	})
	create := inBackground(func() error { return errorOf(n.createContainer(n.ctx(), pod, config)) })
	n.waitUntil("the clean-up after the read", caught.Load)
	n.Daemon.Kill()
	n.waitNotReady()
	close(released)
	require.Error(t, create())
	steps.lift()
	n.Daemon.Start()
	n.WaitReady()
}
