package ocispec

import (
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

func TestOwnerAppliesOnlyToTheDevicesAskedFor(t *testing.T) {
	add := func(container backend.Container) []specs.LinuxDevice {
		spec := &specs.Spec{Linux: &specs.Linux{Devices: []specs.LinuxDevice{{Path: "/dev/other"}}, Resources: &specs.LinuxResources{}}}
		require.NoError(t, AddDevices(t.Context(), spec, &container, &runtimeapi.Device{HostPath: "/dev/null"}))
		return spec.Linux.Devices
	}
	want := add(backend.Container{})
	want[1].UID = new(uint32(1000))
	assert.Equal(t, want, add(backend.Container{DeviceUID: 1000}))
	want[1].GID = new(uint32(2000))
	assert.Equal(t, want, add(backend.Container{DeviceUID: 1000, DeviceGID: 2000}))
}
