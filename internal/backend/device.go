package backend

import (
	"cmp"
	"path"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const allPermissions = "rwm"

// Device is a host device, or a directory of them, that a container gets.
type Device struct {
	HostPath string
	// Destination is the absolute path in the container.
	Destination string
	// Permissions holds each of r, w and m at most once.
	Permissions string
}

// DeviceOf reads a request's device. kubelet passes on a device plugin's fields unchecked, so a
// relative path and an unknown permission are tolerated. No permissions means all three.
func DeviceOf(asked *runtimeapi.Device) Device {
	wanted := cmp.Or(asked.GetPermissions(), allPermissions)
	return Device{
		HostPath:    asked.GetHostPath(),
		Destination: path.Join("/", cmp.Or(asked.GetContainerPath(), asked.GetHostPath())),
		Permissions: strings.Map(func(permission rune) rune {
			if strings.ContainsRune(wanted, permission) {
				return permission
			}
			return -1
		}, allPermissions),
	}
}
