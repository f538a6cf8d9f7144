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

// addDevices adds host devices. A directory stands for every device below it.
func addDevices(ctx context.Context, spec *specs.Spec, devices []*runtimeapi.Device) error {
	for _, asked := range devices {
		source, err := filepath.EvalSymlinks(asked.GetHostPath())
		if err == nil {
			destination := backend.DeviceOf(asked).Destination
			spec.Linux.Devices = slices.DeleteFunc(spec.Linux.Devices, func(other specs.LinuxDevice) bool { return other.Path == destination })
			err = oci.WithDevices(source, destination, backend.DeviceOf(asked).Permissions)(ctx, nil, nil, spec)
		}
		if err != nil {
			return errclass.Invalid.Errorf("devices: host_path %q: %w", asked.GetHostPath(), err)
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
