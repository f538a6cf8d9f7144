package contract

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func TestInputOddWorkingDirectory(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	c := pod.Start(withConfig(&runtimeapi.ContainerConfig{WorkingDir: "srv/./app"}), testbed.Shell("pwd; exec sleep 86400"))
	c.WaitOutput("/srv/app\n")
	assert.Equal(t, "/srv/app\n", c.Sh("pwd"))
	assertWarning(t, n, "working_dir", pod.Config.GetMetadata().GetName())
}

func TestInputOddCapabilities(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	c := pod.Start(withSecurity(&containerSecurity{Capabilities: &runtimeapi.Capability{
		AddCapabilities: []string{"FLY", "net_admin", ""}, DropCapabilities: []string{"SWIM", "NET_RAW"},
	}}))
	assertProcessAndExec(t, n, c, map[string]string{"CapBnd": capabilityMask(usualCapabilities&^(1<<unix.CAP_NET_RAW) | 1<<unix.CAP_NET_ADMIN)})
	assertWarning(t, n, "FLY", pod.Config.GetMetadata().GetName())
	assertWarning(t, n, "SWIM", pod.Config.GetMetadata().GetName())
}

func TestInputOddStopSignalInAnImage(t *testing.T) {
	n := useInParallel(t)
	image := n.Registry.Push("odd:signal", testbed.ImageSpec{Config: testbed.ImageConfig{StopSignal: "${SIGFLY}"}})
	c := n.RunPod().Start(testbed.Image(image.Ref), testbed.Shell("trap 'exit 15' TERM; echo up; sleep 86400 & wait"))
	c.WaitOutput("up")
	assert.Equal(t, runtimeapi.Signal_SIGNAL_SIGTERM, c.Status().GetStopSignal())
	c.Stop(longGrace)
	assert.EqualValues(t, 15, c.Status().GetExitCode())
	assertWarning(t, n, "STOPSIGNAL", "SIGFLY")
}

func TestInputOddAccountsInAnImage(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	for i, test := range []struct{ user, want string }{{"app", "5\n6 7\n"}, {"4242:4343", "4242\n4343\n"}} {
		image := n.Registry.Push(fmt.Sprint("odd:accounts", i), testbed.ImageSpec{Config: testbed.ImageConfig{User: test.user}, Files: map[string]testbed.File{
			"/etc/passwd": {Content: "junk\n# comment\n\n+::::::\napp:x:5:6\r\n"}, "/etc/group": {Content: "junk\n+:::\nteam:x:7:app"},
		}})
		assert.Equal(t, test.want, pod.RunToExit(testbed.Image(image.Ref), testbed.Shell("id -u; id -G")).Stdout)
	}
}

func TestInputOddDevice(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	c := pod.Start(withDevices(&runtimeapi.Device{HostPath: driverlessDevice(t, t.TempDir()+"/device", 1), ContainerPath: "dev/odd", Permissions: "rxr"}))
	assert.Contains(t, c.Exec("dd", "if=/dev/odd", "count=0").Stderr, deviceAllowed)
	assert.Contains(t, c.Exec("dd", "of=/dev/odd", "count=0").Stderr, deviceDenied)
	assertWarning(t, n, "/dev/odd", pod.Config.GetMetadata().GetName())
}

func TestInputOddCPUShares(t *testing.T) {
	pod := useInParallel(t).RunPod()
	for asked, applied := range map[int64]int64{1: 2, 300_000: 262_144} {
		c := pod.Start(withResources(&linuxResources{CpuShares: asked}))
		assert.Equal(t, applied, c.Status().GetResources().GetLinux().GetCpuShares())
	}
}

func TestInputOddPropagationOfAnImageVolume(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	id := n.Pull(n.Registry.Push("odd:volume", testbed.ImageSpec{Scratch: true, Files: map[string]testbed.File{"/file": {Content: "image"}}}).Ref)
	volume := withMounts(&runtimeapi.Mount{
		Image: &runtimeapi.ImageSpec{Image: id}, ContainerPath: "/data", Readonly: true, Propagation: runtimeapi.MountPropagation_PROPAGATION_HOST_TO_CONTAINER,
	})
	if n.DockerAPIBefore(48) {
		assertRefusal(t, createError(pod, volume), codes.Unimplemented, "image volume", "Docker 28")
		return
	}
	assert.Equal(t, "image", pod.Start(volume).Sh("cat /data/file"))
}

func TestInputOddHostIP(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod(withPodConfig(&runtimeapi.PodSandboxConfig{PortMappings: []*runtimeapi.PortMapping{
		{ContainerPort: 80, HostPort: 18471, HostIp: "localhost"},
		{ContainerPort: 80, HostPort: 18472, HostIp: "127.0.0.1.1"},
		{ContainerPort: 80, HostPort: 18473, HostIp: "127.0.0.1"},
	}}))
	rules := n.MustRun("iptables", "--wait", "-t", "nat", "-S")
	assert.Contains(t, rules, "--dport 18473")
	assert.NotRegexp(t, `--dport 1847[12]`, rules)
	assertWarning(t, n, "18471", "localhost", pod.ID)
}
