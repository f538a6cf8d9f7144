package contract

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func withSysctls(sysctls map[string]string) testbed.PodOption {
	return withPodLinux(&runtimeapi.LinuxPodSandboxConfig{Sysctls: sysctls})
}

func withPodNamespaces(options *runtimeapi.NamespaceOption) testbed.PodOption {
	return withPodSecurity(&sandboxSecurity{NamespaceOptions: options})
}

func TestPodSharesHostnameSysctlsAndIPC(t *testing.T) {
	underBothPIDModes(t, func(t *testing.T, n *testbed.Node, mode runtimeapi.NamespaceMode) {
		nodeValue := trimmedFile(t, "/proc/sys/kernel/msgmax")
		pod := n.RunPod(testbed.PodPID(mode), withPodConfig(&runtimeapi.PodSandboxConfig{Hostname: "web-0.example"}), withSysctls(map[string]string{
			"kernel.msgmax": "7777", "fs.mqueue.msg_max": "77", "net.ipv4.ip_local_port_range": "2000 3000",
			"net/ipv4/conf/eth0/arp_ignore": "2", "net.ipv4.ip_unprivileged_port_start": "81",
		}))
		first, second, stranger := pod.Start(), pod.Start(), n.RunPod(testbed.PodPID(mode)).Start()

		for _, c := range []*testbed.Container{first, second} {
			assert.Equal(t, strings.Repeat("web-0.example\n", 3), c.Sh("hostname; cat /etc/hostname; echo $HOSTNAME"))
			assert.Equal(t, "7777\n77\n2000\t3000\n2\n81\n", c.Sh(
				"cd /proc/sys; cat kernel/msgmax fs/mqueue/msg_max net/ipv4/ip_local_port_range net/ipv4/conf/eth0/arp_ignore net/ipv4/ip_unprivileged_port_start"))
		}
		assert.Equal(t, nodeValue, trimmedFile(t, "/proc/sys/kernel/msgmax"))

		first.Sh("echo shared >/dev/shm/contract; touch /dev/mqueue/queue")
		assert.Equal(t, "shared\nqueue\n1777\n", second.Sh("cat /dev/shm/contract; ls /dev/mqueue; stat -c %a /dev/shm"))
		assert.Empty(t, stranger.Sh("ls /dev/shm; ls /dev/mqueue"))
		assert.NoFileExists(t, "/dev/shm/contract")

		one, two, other := mainProcess(t, n, first), mainProcess(t, n, second), mainProcess(t, n, stranger)
		for kind, shared := range map[string]bool{"net": true, "ipc": true, "mnt": false, "pid": mode == runtimeapi.NamespaceMode_POD} {
			assert.Equal(t, shared, namespaceLink(t, one, kind) == namespaceLink(t, two, kind), "%s is shared in the pod", kind)
			assert.NotEqual(t, namespaceLink(t, one, kind), namespaceLink(t, other, kind))
			assert.NotEqual(t, namespaceLink(t, one, kind), namespaceLink(t, os.Getpid(), kind))
		}

		// A container that kubelet restarts finds the pod as it was.
		first.Remove()
		second.Remove()
		assert.Equal(t, testbed.Result{Stdout: "shared\n7777\n"}, pod.RunToExit(testbed.Command("cat", "/dev/shm/contract", "/proc/sys/kernel/msgmax")))
	})
}

func TestPodInTheNodesNamespaces(t *testing.T) {
	n := useInParallel(t)
	const node = runtimeapi.NamespaceMode_NODE
	shared, err := os.CreateTemp("/dev/shm", "node")
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.Remove(shared.Name())) })
	require.NoError(t, shared.Close())

	for asked, option := range map[string]testbed.PodOption{
		"net uts": testbed.HostNetwork,
		"ipc":     withPodNamespaces(&runtimeapi.NamespaceOption{Ipc: node}),
		"pid":     testbed.PodPID(node),
	} {
		c := n.RunPod(option).Start()
		pid := mainProcess(t, n, c)
		for _, kind := range []string{"net", "uts", "ipc", "pid"} {
			assert.Equal(t, strings.Contains(asked, kind), namespaceLink(t, pid, kind) == namespaceLink(t, os.Getpid(), kind),
				"a pod that asked for the node's %s has the node's %s", asked, kind)
		}
		assert.Equal(t, asked == "ipc", c.Exec("test", "-e", shared.Name()).ExitCode == 0, "a pod that asked for the node's %s has its /dev/shm", asked)
	}
}

func TestPodOnTheNodesNetworkKeepsItsHostname(t *testing.T) {
	n := useInParallel(t)
	nodeName, err := os.Hostname()
	require.NoError(t, err)
	pod, err := n.TryRunPod(n.PodConfig(testbed.HostNetwork, withPodConfig(&runtimeapi.PodSandboxConfig{Hostname: "own-name"})), "")
	require.NoError(t, err)
	assert.Equal(t, "own-name\nown-name\nown-name\n", pod.RunToExit(testbed.Shell("hostname; cat /etc/hostname; echo $HOSTNAME")).Stdout)
	assert.Equal(t, nodeName, trimmedFile(t, "/proc/sys/kernel/hostname"))
}

func TestPodSysctlsThatWouldReachTheNodeAreRefused(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := useInParallel(t)
	for name, option := range map[string]testbed.PodOption{
		"vm.swappiness":           testbed.PodPID(runtimeapi.NamespaceMode_CONTAINER),
		"net.ipv4.tcp_syncookies": testbed.HostNetwork,
		"kernel.msgmax":           withPodNamespaces(&runtimeapi.NamespaceOption{Ipc: runtimeapi.NamespaceMode_NODE}),
	} {
		// The value is the present one, so the node is safe even if the refusal is missing.
		value := trimmedFile(t, "/proc/sys", strings.ReplaceAll(name, ".", "/"))
		assertRefusal(t, runPodError(n.Client, option, withSysctls(map[string]string{name: value})), codes.InvalidArgument, name)
	}
}

func TestPodWithASysctlThatTheKernelRejectsIsUndone(t *testing.T) {
	n := useInParallel(t)
	for name, value := range map[string]string{"net.ipv4.no_such_setting": "1", "kernel.msgmax": "many"} {
		config := n.PodConfig(withSysctls(map[string]string{name: value}))
		_, err := n.TryRunPod(config, "")
		assertRefusal(t, err, codes.InvalidArgument, name)
		assert.Empty(t, listedPodIDs(t, n.Client, &runtimeapi.PodSandboxFilter{LabelSelector: config.GetLabels()}))
		assert.Empty(t, containersInDaemon(n, config))
	}
}

func TestContainerJoinsATargetsPIDNamespace(t *testing.T) {
	n := useInParallel(t)
	targeting := func(id string) testbed.ContainerOption {
		return withSecurity(&containerSecurity{NamespaceOptions: &runtimeapi.NamespaceOption{Pid: runtimeapi.NamespaceMode_TARGET, TargetId: id}})
	}
	pod := n.RunPod()
	target := pod.Start(testbed.Command("sleep", "54321"))
	debugger := pod.Start(targeting(target.ID))
	assert.Equal(t, "sleep\x0054321\x00", debugger.Sh("cat /proc/1/cmdline"))

	other := pod.Start(targeting(target.ID))
	other.Stop(0)
	assert.Equal(t, runtimeapi.ContainerState_CONTAINER_RUNNING, target.Status().GetState(), "the target outlives a debugger")

	assertRefusal(t, createError(pod, targeting("")), codes.InvalidArgument, "target_id")
	assertRefusal(t, createError(pod, targeting(absentObjectID)), codes.InvalidArgument, "target_id")
	assertRefusal(t, createError(n.RunPod(), targeting(target.ID)), codes.InvalidArgument, "target_id", "another pod")

	target.Stop(0)
	assert.EqualValues(t, 137, debugger.WaitExit().GetExitCode(), "a debugger ends with its target")
	assertRefusal(t, createError(pod, targeting(target.ID)), codes.InvalidArgument, "target_id")
}

func TestContainerInASharedPIDNamespaceTakesItsChildrenWithIt(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod(testbed.PodPID(runtimeapi.NamespaceMode_POD))
	watcher := pod.Start()
	stopped := pod.Start(testbed.Shell("sleep 11111 & echo up; wait"))
	stopped.WaitOutput("up")
	stopped.Stop(0)
	assert.Zero(t, pod.RunToExit(testbed.Shell("sleep 11111 & exit 0")).ExitCode)
	watcher.Sh("for i in $(seq 600); do ps | grep -q '[s]leep 1111[1]' || exit 0; sleep 0.1; done; ps; exit 1")
}

func TestPodUserNamespaceIsHonouredOrNotAdvertised(t *testing.T) {
	n := useInParallel(t)
	mappings := []*runtimeapi.IDMapping{{HostId: 300000, Length: 65536}}
	offered := !testbed.IsDocker() && testbed.IsLatest()
	assert.Equal(t, offered, advertisedHandlers(t, n.Client)[""].GetUserNamespaces())

	pod, err := n.TryRunPod(n.PodConfig(withPodNamespaces(&runtimeapi.NamespaceOption{
		UsernsOptions: &runtimeapi.UserNamespace{Mode: runtimeapi.NamespaceMode_POD, Uids: mappings, Gids: mappings},
	})), "")
	if offered {
		require.NoError(t, err)
		assert.Equal(t, strings.Fields("0 300000 65536 0 300000 65536"), strings.Fields(pod.Start().Sh("cat /proc/1/uid_map /proc/1/gid_map")))
		return
	}
	assertRefusal(t, err, codes.Unimplemented, "userns_options")

	// kubelet sends this for every ordinary pod.
	plain := n.RunPod(withPodNamespaces(&runtimeapi.NamespaceOption{UsernsOptions: &runtimeapi.UserNamespace{Mode: runtimeapi.NamespaceMode_NODE}}))
	assert.Equal(t, namespaceLink(t, os.Getpid(), "user"), namespaceLink(t, mainProcess(t, n, plain.Start()), "user"))

	dir := directoryWith(t, map[string]string{"file": ""})
	mapped, err := plain.TryStart(withMounts(&runtimeapi.Mount{HostPath: dir, ContainerPath: "/data", UidMappings: mappings, GidMappings: mappings}))
	assertRefusal(t, err, codes.Unimplemented, "uidMappings")
	assert.Nil(t, mapped)
}
