package ocispec

import (
	"context"
	"errors"
	"maps"
	"path/filepath"
	"slices"

	"github.com/containerd/containerd/v2/pkg/oci"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"tags.cncf.io/container-device-interface/pkg/cdi"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// AddDevices adds host devices of a container. A directory stands for every device below it.
func AddDevices(ctx context.Context, spec *specs.Spec, container *backend.Container, devices ...*runtimeapi.Device) error {
	for _, asked := range devices {
		device := backend.DeviceOf(asked)
		spec.Linux.Devices = slices.DeleteFunc(spec.Linux.Devices, func(other specs.LinuxDevice) bool { return other.Path == device.Destination })
		before := len(spec.Linux.Devices)
		source, err := filepath.EvalSymlinks(device.HostPath)
		if err == nil {
			err = oci.WithDevices(source, device.Destination, device.Permissions)(ctx, nil, nil, spec)
		}
		if err != nil {
			return errclass.Invalid.Errorf("devices: host_path %q: %w", device.HostPath, err)
		}
		for i := before; i < len(spec.Linux.Devices); i++ {
			if container.DeviceUID != 0 {
				spec.Linux.Devices[i].UID = new(container.DeviceUID)
			}
			if container.DeviceGID != 0 {
				spec.Linux.Devices[i].GID = new(container.DeviceGID)
			}
		}
	}
	return nil
}

// CDIDeviceNames returns each CDI device of a container once. Older device plugins ask in annotations.
func CDIDeviceNames(config *runtimeapi.ContainerConfig) ([]string, error) {
	_, annotated, err := cdi.ParseAnnotations(config.GetAnnotations())
	if err != nil {
		return nil, errclass.Invalid.Errorf("annotations: %w", err)
	}
	var asked, names []string
	for _, device := range config.GetCDIDevices() {
		asked = append(asked, device.GetName())
	}
	for _, name := range slices.Concat(asked, annotated) {
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names, nil
}

// InjectCDIDevices reads the CDI specs anew for each container that wants a device. Few do, so that
// costs less than watching the directories, and it never sees a stale spec.
func InjectCDIDevices(spec *specs.Spec, names, dirs []string) error {
	if len(names) == 0 {
		return nil
	}
	if len(dirs) == 0 {
		dirs = cdi.DefaultSpecDirs
	}
	cache, err := cdi.NewCache(cdi.WithSpecDirs(dirs...), cdi.WithAutoRefresh(false))
	if err == nil {
		_, err = cache.InjectDevices(spec, names...)
		if err != nil {
			// A broken spec file is the likely reason for an unknown device.
			err = errors.Join(err, errors.Join(slices.Concat(slices.Collect(maps.Values(cache.GetErrors()))...)...))
		}
	}
	if err != nil {
		return errclass.Invalid.Errorf("CDI_devices, with specs from %q: %w", dirs, err)
	}
	return nil
}
