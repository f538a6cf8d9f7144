package contract

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"k8s.io/client-go/tools/remotecommand"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/dockershim"
	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

// leaving is a node on which cri-dockerd runs, and criserver does not.
type leaving struct {
	*testbed.Node
	t   *testing.T
	old *dockershim.Server
}

// leaveCRIDockerd checks at the end that removing the pods through criserver has left nothing of them.
func leaveCRIDockerd(t *testing.T) leaving {
	testbed.OnlyOn(t, testbed.Docker, "cri-dockerd's pods run on Docker, and TestOnlyDockerAdoptsPods has the refusal")
	n := testbed.Use(t)
	n.Pull(testbed.PauseImage)
	n.Pull(testbed.BusyboxImage)
	audit := inventory.Audit(t, n, "server holds: ")
	t.Cleanup(func() {
		audit()
		assert.Empty(t, inventory.Glob(dockershim.CheckpointDir+"/*"))
	})
	n.Server.Stop()
	return leaving{n, t, dockershim.Start(t, n)}
}

// runPod runs a pod through cri-dockerd. The result's methods call criserver.
func (l leaving) runPod(options ...testbed.PodOption) *testbed.Pod {
	config := l.PodConfig(options...)
	run, err := l.old.Runtime.RunPodSandbox(l.t.Context(), &runtimeapi.RunPodSandboxRequest{Config: config})
	require.NoError(l.t, err)
	return l.AdoptPod(run.GetPodSandboxId(), config)
}

func (l leaving) create(pod *testbed.Pod, options ...testbed.ContainerOption) *testbed.Container {
	config := pod.ContainerConfig(options...)
	created, err := l.old.Runtime.CreateContainer(l.t.Context(), &runtimeapi.CreateContainerRequest{PodSandboxId: pod.ID, Config: config, SandboxConfig: pod.Config})
	require.NoError(l.t, err)
	return pod.AdoptContainer(created.GetContainerId(), config)
}

func (l leaving) tryStart(c *testbed.Container) error {
	_, err := l.old.Runtime.StartContainer(l.t.Context(), &runtimeapi.StartContainerRequest{ContainerId: c.ID})
	return err
}

func (l leaving) start(pod *testbed.Pod, options ...testbed.ContainerOption) *testbed.Container {
	c := l.create(pod, options...)
	require.NoError(l.t, l.tryStart(c))
	return c
}

func (l leaving) adopt() {
	l.old.Stop()
	l.Server.Reconfigure("--adopt-pods")
}

// seenByKubelet is what kubelet reads of every pod and container, by ID. It leaves out what cri-dockerd does not report.
func seenByKubelet(t *testing.T, client *testbed.Client) map[string]string {
	seen := map[string]string{}
	pods, err := client.Runtime.ListPodSandbox(t.Context(), &runtimeapi.ListPodSandboxRequest{})
	require.NoError(t, err)
	for _, pod := range pods.GetItems() {
		response, err := client.Runtime.PodSandboxStatus(t.Context(), &runtimeapi.PodSandboxStatusRequest{PodSandboxId: pod.GetId()})
		require.NoError(t, err)
		seen[pod.GetId()] = prototext.Format(response.GetStatus())
	}
	containers, err := client.Runtime.ListContainers(t.Context(), &runtimeapi.ListContainersRequest{})
	require.NoError(t, err)
	for _, c := range containers.GetContainers() {
		response, err := client.Runtime.ContainerStatus(t.Context(), &runtimeapi.ContainerStatusRequest{ContainerId: c.GetId()})
		require.NoError(t, err)
		s := response.GetStatus()
		s.ImageId, s.Resources, s.User, s.StopSignal = "", nil, nil, 0
		s.StartedAt, s.FinishedAt = max(s.GetStartedAt(), 0), max(s.GetFinishedAt(), 0) // cri-dockerd's "never" is negative.
		slices.SortFunc(s.Mounts, func(a, b *runtimeapi.Mount) int { return strings.Compare(a.GetContainerPath(), b.GetContainerPath()) })
		seen[c.GetId()] = c.GetPodSandboxId() + "\n" + prototext.Format(s)
	}
	return seen
}

func hostPort(port int32) testbed.PodOption {
	return func(config *runtimeapi.PodSandboxConfig) {
		config.PortMappings = []*runtimeapi.PortMapping{{HostPort: port, ContainerPort: 80}}
	}
}

func TestAdoptionChangesNothingThatKubeletSees(t *testing.T) {
	l := leaveCRIDockerd(t)
	pod := l.runPod(hostPort(18181), func(config *runtimeapi.PodSandboxConfig) {
		config.Metadata.Attempt, config.Annotations["note"] = 2, "two\nlines, and \"quotes\""
	})
	running := l.start(pod, testbed.Mount(t.TempDir(), "/data"), func(config *runtimeapi.ContainerConfig) { config.Metadata.Attempt = 4 })
	exited, created := l.start(pod, testbed.Shell("echo before; exit 3")), l.create(pod, testbed.Shell("echo late"))
	require.Error(t, l.tryStart(l.create(pod, testbed.Command("/no/such/program"))))
	l.start(l.runPod(testbed.HostNetwork, func(config *runtimeapi.PodSandboxConfig) {
		config.Linux.SecurityContext.NamespaceOptions.Ipc = runtimeapi.NamespaceMode_NODE
	}))
	finished := l.runPod()
	l.Docker("wait", exited.ID, l.start(finished, testbed.Command("true")).ID)
	_, err := l.old.Runtime.StopPodSandbox(t.Context(), &runtimeapi.StopPodSandboxRequest{PodSandboxId: finished.ID})
	require.NoError(t, err)
	processes := func() string {
		return l.Docker("inspect", "--format={{.State.Pid}} {{.State.StartedAt}}", pod.ID, running.ID, finished.ID)
	}
	before, pids, rules := seenByKubelet(t, l.old.Client), processes(), inventory.HostPortRules(l.Node)
	require.Len(t, before, 9)
	require.NotEmpty(t, rules)

	l.adopt()
	assert.Equal(t, before, seenByKubelet(t, l.Client))
	assert.True(t, runNodeCheck(t, l.Node).podsCanRun)
	l.Server.Kill()
	l.Dockerd.Restart()
	l.Server.Reconfigure() // The records are enough.
	assert.Equal(t, before, seenByKubelet(t, l.Client))
	assert.Equal(t, pids, processes())
	assert.Equal(t, rules, inventory.HostPortRules(l.Node))

	assert.Equal(t, "before", l.Crictl("logs", exited.ID))
	created.Start()
	created.WaitExit()
	assert.Equal(t, "late", l.Crictl("logs", created.ID))
	exited.Remove()
	_, err = os.Lstat(exited.LogPath())
	assert.ErrorIs(t, err, os.ErrNotExist)

	ip := pod.IP()
	pod.Stop()
	assert.NoFileExists(t, addressLease(ip))
	assert.Empty(t, inventory.HostPortRules(l.Node))
}

func TestAdoptedContainersServeEveryCall(t *testing.T) {
	l := leaveCRIDockerd(t)
	pod := l.runPod(testbed.PodPID(runtimeapi.NamespaceMode_POD), func(config *runtimeapi.PodSandboxConfig) {
		config.DnsConfig = &runtimeapi.DNSConfig{Servers: []string{"10.96.0.10"}, Searches: []string{"default.svc.cluster.local"}}
	})
	server := l.start(pod, testbed.Shell("head -c 1048576 /dev/zero >/big; trap 'exit 7' TERM; while :; do echo pong | nc -l -p 8000 & wait; done"))
	shell := l.start(pod, testbed.Command("sh"), func(config *runtimeapi.ContainerConfig) { config.Stdin, config.StdinOnce = true, true })
	hungry := l.start(pod, testbed.Shell("until [ -e /go ]; do sleep 0.1; done; exec tail /dev/zero"), func(config *runtimeapi.ContainerConfig) {
		config.Linux.Resources.MemoryLimitInBytes = 32 << 20
	})
	l.adopt()
	events := subscribeToEvents(t, l.Client)

	var output bytes.Buffer
	require.NoError(t, shell.Attach(t.Context(), testbed.SPDY, remotecommand.StreamOptions{Stdin: strings.NewReader("echo $((6 * 7))\n"), Stdout: &output}))
	expectEvent(t, events, shell.ID, stoppedEvent)
	assert.Equal(t, "42", l.Crictl("logs", shell.ID))

	testbed.Eventually(t, "a listener", func() error { return exitError(server.Exec("sh", "-c", "netstat -ltn | grep :8000")) })
	answer := make([]byte, 5)
	_, err := io.ReadFull(pod.PortForward(testbed.SPDY, 8000), answer)
	require.NoError(t, err)
	assert.Equal(t, "pong\n", string(answer))

	testbed.Eventually(t, "the figures", func() error {
		response, err := l.Runtime.ContainerStats(t.Context(), &runtimeapi.ContainerStatsRequest{ContainerId: server.ID})
		s := response.GetStats()
		if s.GetCpu().GetUsageCoreNanoSeconds().GetValue() == 0 || s.GetMemory().GetWorkingSetBytes().GetValue() == 0 || s.GetWritableLayer().GetUsedBytes().GetValue() < 1<<20 {
			return fmt.Errorf("they are %v (%w)", s, err)
		}
		return nil
	})
	podStats, err := l.Runtime.PodSandboxStats(t.Context(), &runtimeapi.PodSandboxStatsRequest{PodSandboxId: pod.ID})
	require.NoError(t, err)
	assert.Equal(t, "eth0", podStats.GetStats().GetLinux().GetNetwork().GetDefaultInterface().GetName())

	_, err = l.Runtime.UpdateContainerResources(t.Context(), &runtimeapi.UpdateContainerResourcesRequest{
		ContainerId: server.ID, Linux: &runtimeapi.LinuxContainerResources{CpuPeriod: 100000, CpuQuota: 40000},
	})
	require.NoError(t, err)
	assert.Contains(t, server.Sh("cd /sys/fs/cgroup; cat cpu.max 2>/dev/null || cat cpu/cpu.cfs_quota_us"), "40000")

	_, err = l.Runtime.ReopenContainerLog(t.Context(), &runtimeapi.ReopenContainerLogRequest{ContainerId: server.ID})
	assert.Equal(t, codes.Unimplemented, status.Code(err), "kubelet must put the link back")

	hungry.Exec("touch", "/go")
	assert.Equal(t, "OOMKilled", hungry.WaitExit().GetReason())

	const surroundings = "cat /etc/resolv.conf /etc/hostname /proc/1/comm; hostname; ls /dev/shm; for ns in net ipc pid; do readlink /proc/self/ns/$ns; done"
	want := server.Sh("touch /dev/shm/kept; " + surroundings)
	require.Contains(t, want, "nameserver 10.96.0.10\nsearch default.svc.cluster.local\n")
	server.Stop(int64(testbed.Patience.Seconds()))
	assert.EqualValues(t, 7, server.Status().GetExitCode())
	assert.Equal(t, want, pod.RunToExit(testbed.Shell(surroundings)).Stdout, "a new container is in the same pod, and has a log in CRI's format")
}

func exitError(result testbed.Result) error {
	if result.ExitCode != 0 {
		return fmt.Errorf("%+v", result)
	}
	return nil
}

func TestAdoptedPodIsDetachedWithTheArgumentsOfItsAdd(t *testing.T) {
	l := leaveCRIDockerd(t)
	calls := t.TempDir()
	const recorder = "/var/lib/recorder"
	require.NoError(t, os.MkdirAll(recorder, 0o755))
	require.NoError(t, os.WriteFile(recorder+"/portmap", fmt.Appendf(nil, `#!/bin/sh
[ "$CNI_COMMAND" = DEL ] || exec %[2]s/portmap
{ echo "$CNI_IFNAME $CNI_ARGS"; readlink -f "$CNI_NETNS"; } >%[1]s/args
tee %[1]s/config | %[2]s/portmap`, calls, testbed.CNIBinDir), 0o755))
	pod := l.runPod(hostPort(18182))
	l.old.Stop()
	// The present configuration would free neither the address nor the port.
	l.SetCNI(map[string]string{"10-other.conflist": `{"cniVersion": "1.0.0", "name": "other", "plugins": [{"type": "loopback"}]}`})
	l.Server.Reconfigure("--adopt-pods", "--cni-bin-dir="+recorder+","+testbed.CNIBinDir)
	ip := pod.IP()
	pod.Stop()

	assert.NoFileExists(t, addressLease(ip))
	assert.Empty(t, inventory.HostPortRules(l.Node))
	assert.Contains(t, l.MustRun("cat", calls+"/args"),
		fmt.Sprintf("eth0 IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=%s;K8S_POD_INFRA_CONTAINER_ID=%s\n", pod.Config.GetMetadata().GetName(), pod.ID))
	assert.Contains(t, l.MustRun("cat", calls+"/config"), `"hostPort":18182`)
}

func TestAdoptionWaitsForCRIDockerdAndNamesWhatItCannotAdopt(t *testing.T) {
	l := leaveCRIDockerd(t)
	good, odd := l.runPod(), l.runPod()
	l.start(good)
	inOdd := l.start(odd)
	oddName := "default/" + odd.Config.GetMetadata().GetName()
	cached := filepath.Join(dockershim.CNICacheDir, "results", "testbed-"+odd.ID+"-eth0")
	aside := filepath.Join(dockershim.CNICacheDir, "aside")
	require.NoError(t, os.Rename(cached, aside))

	l.Server.Launch()
	awaitUnready(t, l.Client, good.Config.GetMetadata().GetName(), "criserver migrate")
	l.Server.Launch("--adopt-pods")
	awaitUnready(t, l.Client, "no pod is adopted yet: cri-dockerd still")
	_, err := l.Runtime.ListPodSandbox(t.Context(), &runtimeapi.ListPodSandboxRequest{})
	assert.Equal(t, codes.Unavailable, status.Code(err), "an empty list would be untrue")
	check := runNodeCheck(t, l.Node, "--adopt-pods")
	assert.Contains(t, check.findings["adoption/error"], "cri-dockerd still")
	assert.Contains(t, check.findings["adoption/warning"], oddName+" cannot be adopted")
	assert.Contains(t, check.findings["other-cri/error"], odd.Config.GetMetadata().GetName())
	assert.NotContains(t, check.findings["other-cri/error"], good.Config.GetMetadata().GetName(), "it need not be stopped")

	l.old.Stop()
	awaitUnready(t, l.Client, "Not adopted: "+oddName, "has no CNI ADD for it")
	assert.Equal(t, runtimeapi.PodSandboxState_SANDBOX_READY, good.Status().GetState())
	assert.Len(t, seenByKubelet(t, l.Client), 2)
	assert.Equal(t, "true\ntrue", l.Docker("inspect", "--format={{.State.Running}}", odd.ID, inOdd.ID))

	require.NoError(t, os.Rename(aside, cached))
	l.WaitReady()
	assert.Equal(t, "alive\n", inOdd.Sh("echo alive"))
}

// After a reboot, or a `docker rm`, cri-dockerd's pods are in pieces.
func TestAdoptionTakesUpWhatIsLeftOfEndedPods(t *testing.T) {
	l := leaveCRIDockerd(t)
	dead, headless := l.runPod(), l.runPod()
	l.Docker("wait", l.start(dead, testbed.Shell("exit 5")).ID)
	survivor := l.start(headless)
	require.Len(t, inventory.Leases(), 2)
	l.old.Stop()
	l.Docker("kill", dead.ID)
	l.Docker("rm", "--force", headless.ID)
	l.Server.Reconfigure("--adopt-pods")

	for _, pod := range []*testbed.Pod{dead, headless} {
		assert.Equal(t, runtimeapi.PodSandboxState_SANDBOX_NOTREADY, pod.Status().GetState())
	}
	assert.Equal(t, runtimeapi.ContainerState_CONTAINER_RUNNING, survivor.Status().GetState())
	testbed.Eventually(t, "only the address in use to be held", func() error {
		if leases := inventory.Leases(); !slices.Equal(leases, []string{addressLease(headless.IP())}) {
			return fmt.Errorf("the leases are %v", leases)
		}
		return nil
	})
}

func TestServerOnCRIDockerdsSocketAdopts(t *testing.T) {
	l := leaveCRIDockerd(t)
	pod := l.runPod(testbed.HostNetwork)
	l.old.Stop()
	l.Server.Reconfigure("--adopt-pods", "--cri-dockerd-endpoint=unix:///var"+l.Socket)
	assert.Equal(t, runtimeapi.PodSandboxState_SANDBOX_READY, pod.Status().GetState())
}
