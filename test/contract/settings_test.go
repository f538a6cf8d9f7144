package contract

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

const racyExecNofile = "Debian 12's runc sets it in a race with Go's runtime (https://github.com/opencontainers/runc/issues/4195)"

// TestSettingsShowInContainers looks at one container under the defaults, and then at its like under other settings.
func TestSettingsShowInContainers(t *testing.T) {
	n := testbed.Use(t)
	image := n.Registry.Push("settings/volume:1", testbed.ImageSpec{
		Files:  map[string]testbed.File{"/data/seed": {Content: "seed"}},
		Config: testbed.ImageConfig{Volumes: map[string]struct{}{"/data": {}}},
	})
	dir := t.TempDir()
	for i, name := range []string{"/card", "/cards/one", "/cdi"} {
		require.NoError(t, os.Chown(driverlessDevice(t, dir+name, uint32(i)), 7, 8))
	}
	devices := withDevices(
		&runtimeapi.Device{HostPath: dir + "/card", ContainerPath: "/dev/card", Permissions: "r"},
		&runtimeapi.Device{HostPath: dir + "/cards", ContainerPath: "/dev/cards", Permissions: "rw"},
	)
	const cdiFile = "/var/run/cdi/settings.json"
	require.NoError(t, os.MkdirAll(filepath.Dir(cdiFile), 0o755))
	require.NoError(t, os.WriteFile(cdiFile, fmt.Appendf(nil, `{"cdiVersion": "0.7.0", "kind": "settings.example/card",
		"devices": [{"name": "one", "containerEdits": {"deviceNodes": [{"path": "/dev/cdi", "hostPath": %q}]}}]}`, dir+"/cdi"), 0o644))
	t.Cleanup(func() { assert.NoError(t, os.Remove(cdiFile)) })
	start := func() *testbed.Container {
		return n.RunPod().Start(testbed.Image(image.Ref), devices, withCDIDevice("settings.example/card=one"),
			withSecurity(&containerSecurity{RunAsUser: int64Value(1000), RunAsGroup: int64Value(2000)}),
			testbed.Shell(`until [ -e /dev/shm/go ]; do sleep 0.1; done; head -c 50000 /dev/zero | tr '\0' x; echo; echo end; sleep 100000`))
	}
	const (
		owners   = "stat -c %u:%g /dev/card /dev/cards/one /dev/cdi"
		sysctls  = "cd /proc/sys/net/ipv4; cat ip_unprivileged_port_start ping_group_range"
		rootLine = "grep ' / overlay ' /proc/mounts"
	)
	before := start()
	assert.Equal(t, "7:8\n7:8\n1000:2000\n", before.Sh(owners), "a CDI device is the user's under any setting")
	assert.Contains(t, before.Sh("cat /proc/mounts"), " /data ")
	assert.Equal(t, !testbed.IsDocker(), strings.Contains(before.Sh(rootLine), "volatile"))

	flags := []string{
		"--default-ulimits=nofile=512:768,core=7:unlimited", "--device-ownership-from-security-context", "--ignore-image-volumes",
		"--max-log-line-size=20000", "--containerd-volatile-layers=false", "--unprivileged-ports=false", "--unprivileged-ping=false", "--selinux=off",
	}
	n.Server.Reconfigure(flags...)
	c := start()

	for _, process := range []string{"1", "self"} {
		limits := c.Sh("cat /proc/" + process + "/limits")
		assert.Regexp(t, `Max core file size +7 +unlimited `, limits, process)
		if process == "self" && !testbed.IsLatest() {
			t.Log("an exec's limit of open files is not checked: " + racyExecNofile)
			continue
		}
		assert.Regexp(t, `Max open files +512 +768 `, limits, process)
	}

	assert.Equal(t, "1000:2000\n1000:2000\n1000:2000\n", c.Sh(owners))
	assert.Contains(t, c.Exec("dd", "if=/dev/card", "count=0").Stderr, deviceAllowed)
	assert.Contains(t, c.Exec("dd", "of=/dev/card", "count=0").Stderr, deviceDenied)
	assert.Contains(t, c.Exec("dd", "of=/dev/cards/one", "count=0").Stderr, deviceAllowed)
	assert.Equal(t, "7:8", n.MustRun("stat", "-c", "%u:%g", dir+"/card"), "the node's own is unchanged")

	assert.Equal(t, "seed", c.Sh("cat /data/seed"))
	assert.Equal(t, testbed.IsDocker(), strings.Contains(c.Sh("cat /proc/mounts"), " /data "))
	const noEffect = "ignore-image-volumes has no effect"
	assert.Equal(t, testbed.IsDocker(), strings.Contains(n.Server.Log(), noEffect))
	assert.Equal(t, testbed.IsDocker(), strings.Contains(runNodeCheck(t, n, flags...).findings["image-volumes/warning"], noEffect))

	assert.NotContains(t, c.Sh(rootLine), "volatile")

	assert.Equal(t, "1024\n1\t0\n", c.Sh(sysctls))
	assert.Contains(t, c.Exec("timeout", "60", "nc", "-l", "-p", "80").Stderr, "Permission denied")
	assert.Equal(t, "0\n0\t2147483647\n", before.Sh(sysctls), "a pod keeps what it started with")
	own := n.RunPod(withPodLinux(&runtimeapi.LinuxPodSandboxConfig{Sysctls: map[string]string{"net.ipv4.ip_unprivileged_port_start": "80"}})).
		Start(devices, withSecurity(&containerSecurity{RunAsUser: int64Value(1000)}))
	assert.Equal(t, "80\n1\t0\n", own.Sh(sysctls))
	assert.Equal(t, "1000:8\n", own.Sh("stat -c %u:%g /dev/card"), "with no runAsGroup, the group is the node's")

	for _, container := range []*testbed.Container{before, c} {
		container.Sh("touch /dev/shm/go")
		container.WaitOutput("end")
		var shapes []string
		for _, record := range container.Log() {
			shapes = append(shapes, fmt.Sprint(len(record.Text), record.Partial))
		}
		assert.Equal(t, []string{"20000 true", "20000 true", "10000 false", "3 false"}, shapes)
	}
}

func TestSettingsThatTheNodeCannotMeet(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	const tooMany = "--default-ulimits=nofile=1024:4294967296"
	check := runNodeCheck(t, n, tooMany, "--selinux=on")
	assert.Contains(t, check.findings["ulimits/error"], "fs.nr_open")
	assertRefusal(t, createError(n.NewServer(tooMany).RunPod()), codes.FailedPrecondition, "default-ulimits", "nofile", "fs.nr_open")

	if _, err := os.Stat("/sys/fs/selinux/enforce"); err == nil {
		t.Skip("the rest needs a kernel without SELinux")
	}
	assert.Contains(t, check.findings["selinux/error"], "kernel")
	result := n.RunServer("--selinux=on")
	assert.NotZero(t, result.ExitCode)
	assert.Contains(t, result.Stdout+result.Stderr, "selinux is on, but this node's kernel")
}

func TestCNITemplateGivesPodsTheNodesCIDR(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	dir := directoryWith(t, map[string]string{"pods.tmpl": `{"cniVersion": "1.0.0", "name": "templated", "plugins": [{"type": "ptp", "ipam": {
		"type": "host-local",
		"ranges": [{{range $i, $cidr := .PodCIDRRanges}}{{if $i}}, {{end}}[{"subnet": "{{$cidr}}"}]{{end}}],
		"routes": [{{range $i, $route := .Routes}}{{if $i}}, {{end}}{"dst": "{{$route}}"}{{end}}]}}]}`})
	flags := []string{"--cni-conf-template=" + dir + "/pods.tmpl", "--cni-conf-dir=" + dir + "/net.d"}
	check := runNodeCheck(t, n, flags...)
	assert.Contains(t, check.findings["cni/ok"], "plugin ptp is")
	assert.Contains(t, check.findings["cni-template/note"], "not ready until")
	assert.NotContains(t, check.findings, "cni/error")

	server := n.NewServer(flags...)
	assertRefusal(t, runPodError(server.Client), codes.FailedPrecondition, "pods.tmpl", "pod CIDR")
	assert.NoDirExists(t, dir+"/net.d")
	_, err := server.Runtime.UpdateRuntimeConfig(t.Context(), &runtimeapi.UpdateRuntimeConfigRequest{
		RuntimeConfig: &runtimeapi.RuntimeConfig{NetworkConfig: &runtimeapi.NetworkConfig{PodCidr: "10.77.3.0/24"}},
	})
	require.NoError(t, err)
	testbed.Eventually(t, "the network", func() error {
		status, err := server.Runtime.Status(t.Context(), &runtimeapi.StatusRequest{})
		for _, condition := range status.GetStatus().GetConditions() {
			if !condition.GetStatus() {
				return errors.New(condition.GetMessage())
			}
		}
		return err
	})
	pod := server.RunPod()
	assert.Regexp(t, `^10\.77\.3\.`, pod.IP())
	assert.Contains(t, pod.Start().Sh("ip route"), "default via 10.77.3.1")
}
