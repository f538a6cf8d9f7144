// Package vm tests the installed package under systemd. It runs in the guest of `make test-vm`.
package vm

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// debFile is where the guest has the package.
const debFile = "/mnt/criserver.deb"

func TestMain(m *testing.M) {
	if _, err := os.Stat(debFile); err != nil || !testbed.OnHost() {
		fmt.Fprintln(os.Stderr, "these tests reinstall the machine's criserver, and run only in the guest: use make test-vm")
		os.Exit(1)
	}
	testbed.Main(m)
}

// Without these, the other suites would pass here and prove nothing new.
func TestGuestIsLikeARealNode(t *testing.T) {
	n := testbed.Use(t)
	require.True(t, testbed.CgroupV2())
	assert.Equal(t, "Y", n.MustRun("cat", "/sys/module/apparmor/parameters/enabled"))
	assert.Contains(t, n.MustRun("cat", "/proc/pressure/cpu"), "some avg10=")
	assert.Contains(t, n.MustRun("cat", "/proc/swaps"), "/swap")
	assert.NotEqual(t, "0", n.MustRun("cat", "/proc/sys/vm/nr_hugepages"))

	config, err := n.Runtime.RuntimeConfig(t.Context(), &runtimeapi.RuntimeConfigRequest{})
	require.NoError(t, err)
	assert.Equal(t, runtimeapi.CgroupDriver_SYSTEMD, config.GetLinux().GetCgroupDriver())

	container := n.RunPod().Start()
	assert.Contains(t, container.Sh("cat /proc/1/attr/current"), "(enforce)")
	scope := n.MustRun("systemctl", "list-units", "--plain", "--no-legend", "*"+container.ID+".scope")
	require.NotEmpty(t, scope, "systemd knows the container")
	assert.Contains(t, n.MustRun("systemctl", "show", "--value", "--property=Slice", strings.Fields(scope)[0]), container.Config.GetLabels()["io.kubernetes.pod.uid"])

	report := n.MustRun("criserver", "check")
	assert.Contains(t, report, "cgroup v2")
	assert.Regexp(t, `ok +cgroup-driver +systemd`, report)
	t.Log("\n" + report)
}

func TestUnits(t *testing.T) {
	n := testbed.Use(t)
	assert.Equal(t, testbed.Result{}, n.Run("systemd-analyze", "verify", "criserver.service", "criserver.socket"))
	assert.Equal(t, "enabled\nenabled", n.MustRun("systemctl", "is-enabled", "criserver.service", "criserver.socket"))
	assert.Equal(t, "600 root", n.MustRun("stat", "--format=%a %U", n.Socket))
	assert.Equal(t, "700 root", n.MustRun("stat", "--format=%a %U", n.Server.Root))

	n.MustRun("systemctl", "stop", "criserver.service")
	assert.Contains(t, n.Crictl("version"), testbed.Backend(), "a call on the socket starts the service")
}

func TestReloadAppliesADropIn(t *testing.T) {
	n := testbed.Use(t)
	const dropIn = "/etc/criserver/config.d/test.yaml"
	pid := n.Server.Pid()
	require.NoError(t, os.WriteFile(dropIn, []byte("pinned-images: ['"+testbed.BusyboxImage+"']\n"), 0o600))
	t.Cleanup(func() {
		assert.NoError(t, os.Remove(dropIn))
		n.MustRun("systemctl", "reload", "criserver.service")
	})
	n.Pull(testbed.BusyboxImage)
	n.MustRun("systemctl", "reload", "criserver.service")
	testbed.Eventually(t, "the image to be pinned", func() error {
		if status := n.Crictl("inspecti", testbed.BusyboxImage); !strings.Contains(status, `"pinned": true`) {
			return fmt.Errorf("its status is %s", status)
		}
		return nil
	})
	assert.Equal(t, pid, n.Server.Pid())
}

func TestServiceStartsWithoutTheDaemon(t *testing.T) {
	n := testbed.Use(t)
	container := n.RunPod().Start()
	pid := n.Server.Pid()
	n.Daemon.Stop()
	assert.Equal(t, pid, n.Server.Pid(), "the service outlives the daemon's unit")

	n.MustRun("systemctl", "restart", "criserver.service")
	assert.Zero(t, n.Daemon.Pid(), "the service does not pull the daemon's unit in")
	assert.Contains(t, n.Crictl("info"), testbed.Backend()+" is unavailable")

	n.Daemon.Start()
	n.WaitReady()
	assert.Equal(t, "alive", strings.TrimSpace(container.Sh("echo alive")))
}

func TestPodsOutliveTheService(t *testing.T) {
	for name, disturb := range map[string]func(*testbed.Node){
		"restart": func(n *testbed.Node) { n.MustRun("systemctl", "restart", "criserver.service") },
		"crash":   func(n *testbed.Node) { n.MustRun("systemctl", "kill", "--signal=KILL", "criserver.service") },
		"upgrade": func(n *testbed.Node) { n.MustRun("dpkg", "--install", debFile) },
		"remove and install": func(n *testbed.Node) {
			n.MustRun("dpkg", "--remove", "criserver")
			n.MustRun("dpkg", "--install", debFile)
			n.MustRun("systemctl", "enable", "--now", "criserver")
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := testbed.Use(t)
			shared := t.TempDir()
			pod := n.RunPod()
			container := pod.Start(testbed.Mount(shared, "/shared"),
				testbed.Shell(`i=0; until [ -e /shared/stop ]; do echo $((i+=1)); sleep 0.2; done; echo end; exit 7`))
			container.WaitOutput("1\n")
			ip, before := pod.IP(), n.Server.Pid()

			disturb(n)
			testbed.Eventually(t, "a new server", func() error {
				if now := n.Server.Pid(); now == 0 || now == before {
					return fmt.Errorf("the main PID is %d, and was %d", now, before)
				}
				return nil
			})
			n.WaitReady()
			require.ErrorIs(t, syscall.Kill(before, 0), syscall.ESRCH)

			assert.Equal(t, runtimeapi.PodSandboxState_SANDBOX_READY, pod.Status().GetState())
			assert.Equal(t, runtimeapi.ContainerState_CONTAINER_RUNNING, container.Status().GetState())
			assert.Contains(t, pod.RunToExit(testbed.Command("ip", "address")).Stdout, ip+"/", "a new container joins the pod's network")

			require.NoError(t, os.WriteFile(shared+"/stop", nil, 0o644))
			container.WaitExit()
			assert.EqualValues(t, 7, container.Status().GetExitCode())
			stdout, _ := container.Output()
			var want strings.Builder
			for i := 1; i < strings.Count(stdout, "\n"); i++ {
				fmt.Fprintln(&want, i)
			}
			assert.Equal(t, want.String()+"end\n", stdout)
		})
	}
}
