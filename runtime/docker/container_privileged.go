package docker

import (
	"fmt"
	"path/filepath"
	"slices"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/docker/docker/api/types/container"
	"golang.org/x/sys/unix"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

// allDevices is the cgroup rule that lets a container use any device.
const allDevices = "a *:* rwm"

// privilegedFlagFails is true with Docker 20.10 on a node that is itself a container. The flag then asks
// for capabilities that the node does not hold, and the start fails. Later releases ask only for those
// that they hold (moby's daemon/pkg/oci/caps/utils_linux.go).
func (d *daemon) privilegedFlagFails() bool {
	if d.has(apiCurrentCapabilities) {
		return false
	}
	for capability := uintptr(0); ; capability++ {
		held, err := unix.PrctlRetInt(unix.PR_CAPBSET_READ, capability, 0, 0, 0)
		if err != nil || held == 0 {
			return err == nil
		}
	}
}

// expandPrivileged replaces the privileged flag by all that it stands for, less the devices that the handler withholds.
// It returns mounts with those that this adds.
func expandPrivileged(host *container.HostConfig, c *backend.Container, mounts []*runtimeapi.Mount, stage *stage) ([]*runtimeapi.Mount, error) {
	settings := c.Pod.Handler.Settings
	if settings.NoHostDevices && c.Pod.Handler.Sandboxed {
		// Without the flag, /sys is writable only as a bind mount of the node's, which must not enter a sandbox.
		return nil, unsupported("privileged, with the runtime handler's privileged-without-host-devices", "Docker gives a privileged container in a sandbox the node's devices")
	}
	host.Privileged = false
	host.MaskedPaths, host.ReadonlyPaths = []string{}, []string{}
	if c.Security.Seccomp.Type == runtimeapi.SecurityProfile_RuntimeDefault {
		host.SecurityOpt = append(host.SecurityOpt, "seccomp=unconfined")
	}
	if c.Security.AppArmor.Type == runtimeapi.SecurityProfile_RuntimeDefault {
		host.SecurityOpt = append(host.SecurityOpt, "apparmor=unconfined")
	}
	if !settings.NoHostDevices || settings.AllDevicesAllowed {
		host.DeviceCgroupRules = append(host.DeviceCgroupRules, allDevices)
	}
	if !settings.NoHostDevices {
		devices, err := oci.HostDevices()
		if err != nil {
			return nil, fmt.Errorf("privileged: list the node's devices: %w", err)
		}
		for _, device := range devices {
			host.Devices = append(host.Devices, container.DeviceMapping{PathOnHost: device.Path, PathInContainer: device.Path, CgroupPermissions: "rwm"})
		}
	}

	sysfs, err := stage.addSysfs(c.Pod.Namespaces.Net)
	if err != nil {
		return nil, fmt.Errorf("privileged: mount a writable /sys: %w", err)
	}
	for _, writable := range []*runtimeapi.Mount{
		{HostPath: sysfs, ContainerPath: "/sys"},
		{HostPath: "/sys/fs/cgroup", ContainerPath: "/sys/fs/cgroup"},
	} {
		if !slices.ContainsFunc(mounts, func(m *runtimeapi.Mount) bool {
			return filepath.Clean(m.GetContainerPath()) == writable.GetContainerPath()
		}) {
			mounts = append(slices.Clip(mounts), writable)
		}
	}
	return mounts, nil
}
