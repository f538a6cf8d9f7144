package contract

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// No driver has this major number, so opening such a device tells whether the cgroup allows it, and does nothing else.
const (
	driverlessMajor = 60
	deviceAllowed   = "No such device or address"
	deviceDenied    = "Operation not permitted"
)

func driverlessDevice(t *testing.T, path string, minor uint32) string {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, unix.Mknod(path, unix.S_IFCHR|0o600, int(unix.Mkdev(driverlessMajor, minor))))
	return path
}

func withDevices(devices ...*runtimeapi.Device) testbed.ContainerOption {
	return withConfig(&runtimeapi.ContainerConfig{Devices: devices})
}

func withCDIDevice(name string) testbed.ContainerOption {
	return withConfig(&runtimeapi.ContainerConfig{CDIDevices: []*runtimeapi.CDIDevice{{Name: name}}})
}

func TestDevicesOfTheHost(t *testing.T) {
	n := useInParallel(t)
	pod, dir := n.RunPod(withPodSecurity(&sandboxSecurity{Privileged: true})), directoryWith(t, map[string]string{"file": ""})
	driverlessDevice(t, dir+"/cards/card0", 3)
	require.NoError(t, os.Symlink(driverlessDevice(t, dir+"/pci-0000:00:1f.2", 2), dir+"/by-id"))
	devices := withDevices(
		&runtimeapi.Device{HostPath: driverlessDevice(t, dir+"/both", 1), ContainerPath: "/dev/a:b, c", Permissions: "rw"},
		&runtimeapi.Device{HostPath: dir + "/by-id", ContainerPath: "/dev/readable", Permissions: "r"},
		&runtimeapi.Device{HostPath: dir + "/cards", ContainerPath: "/dev/cards", Permissions: "rwm"},
	)
	const numbers = "stat -c %t:%T '/dev/a:b, c' /dev/readable /dev/cards/card0"
	c := pod.Start(devices)
	assert.Equal(t, "3c:1\n3c:2\n3c:3\n", c.Sh(numbers))

	assertAccess := func() {
		t.Helper()
		assert.Contains(t, c.Exec("dd", "if=/dev/a:b, c", "count=0").Stderr, deviceAllowed)
		assert.Contains(t, c.Exec("dd", "of=/dev/a:b, c", "count=0").Stderr, deviceAllowed)
		assert.Contains(t, c.Exec("dd", "if=/dev/readable", "count=0").Stderr, deviceAllowed)
		assert.Contains(t, c.Exec("dd", "of=/dev/readable", "count=0").Stderr, deviceDenied)
		assert.Contains(t, c.Exec("sh", "-c", "rm -f /dev/other; mknod /dev/other c 60 9 && cat /dev/other").Stderr, deviceDenied)
	}
	assertAccess()
	// Containers have lost their GPUs to an update of their limits.
	require.NoError(t, resizeError(t, n, c, kubeletResources(64, 50000, 512)))
	assertAccess()

	assert.Equal(t, "3c:1\n3c:2\n3c:3\n", pod.Start(devices, withSecurity(&containerSecurity{Privileged: true})).Sh(numbers), "a privileged container")
	for _, name := range []string{"missing", "file"} {
		err := createError(pod, withDevices(&runtimeapi.Device{HostPath: dir + "/" + name, ContainerPath: "/dev/wanted", Permissions: "rw"}))
		assertRefusal(t, err, codes.InvalidArgument, "devices", dir+"/"+name)
	}
}

func TestDevicesFromCDI(t *testing.T) {
	n := useInParallel(t)
	pod, dir := n.RunPod(), directoryWith(t, map[string]string{"library": "driver"})
	const kind = "contract.example/card"
	assertRefusal(t, createError(pod, withCDIDevice(kind+"=plain")), codes.InvalidArgument, "CDI_devices", kind+"=plain")

	const specFile = "/var/run/cdi/contract.json"
	require.NoError(t, os.MkdirAll(filepath.Dir(specFile), 0o755))
	require.NoError(t, os.WriteFile(specFile, fmt.Appendf(nil, `{
		"cdiVersion": "0.7.0", "kind": %q, "containerEdits": {"env": ["VENDOR=contract"]},
		"devices": [
			{"name": "plain", "containerEdits": {
				"env": ["CARD=plain"], "additionalGids": [44],
				"deviceNodes": [{"path": "/dev/card", "hostPath": %q}],
				"mounts": [{"hostPath": %q, "containerPath": "/lib/driver.so", "options": ["ro", "nosuid", "nodev", "bind"]}]
			}},
			{"name": "hooked", "containerEdits": {"hooks": [{"hookName": "createRuntime", "path": "/bin/touch", "args": ["touch", %q]}]}}
		]}`, kind, driverlessDevice(t, dir+"/card", 4), dir+"/library", dir+"/hook-ran"), 0o644))
	t.Cleanup(func() { assert.NoError(t, os.Remove(specFile)) })

	// Older device plugins name their devices in annotations.
	annotated := withConfig(&runtimeapi.ContainerConfig{Annotations: map[string]string{"cdi.k8s.io/contract": kind + "=plain"}})
	for _, option := range []testbed.ContainerOption{withCDIDevice(kind + "=plain"), annotated} {
		c := pod.Start(option, withSecurity(&containerSecurity{SupplementalGroupsPolicy: runtimeapi.SupplementalGroupsPolicy_Strict}))
		assertProcessAndExec(t, n, c, map[string]string{"Groups": "0 44"})
		assert.Equal(t, "contract plain\n3c:4\ndriver", c.Sh("echo $VENDOR $CARD; stat -c %t:%T /dev/card; cat /lib/driver.so"))
		assert.Contains(t, c.Sh("cat /proc/1/environ"), "CARD=plain")
		assert.Contains(t, c.Exec("cat", "/dev/card").Stderr, deviceAllowed)
		assert.Contains(t, c.Exec("touch", "/lib/driver.so").Stderr, readOnlyError)
	}
	assertRefusal(t, createError(pod, withCDIDevice(kind+"=unknown")), codes.InvalidArgument, "CDI_devices", kind+"=unknown")
	assertRefusal(t, createError(pod, withCDIDevice("no kind")), codes.InvalidArgument, "CDI_devices", "no kind")

	if n.DockerAPIBefore(50) {
		assertRefusal(t, createError(pod, withCDIDevice(kind+"=hooked")), codes.Unimplemented, "CDI_devices", "hooks", "Docker 28.2")
		return
	}
	// Docker keeps a cache of its own, which learns of a new file in the background.
	testbed.Eventually(t, "a device with a hook", func() error {
		_, err := pod.TryStart(withCDIDevice(kind + "=hooked"))
		return err
	})
	assert.FileExists(t, dir+"/hook-ran")
}
