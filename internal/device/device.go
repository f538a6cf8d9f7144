// Package device reads a request's device. kubelet passes on a device plugin's fields unchecked.
package device

import (
	"cmp"
	"path"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const allPermissions = "rwm"

// Destination is the device's absolute path in the container.
func Destination(d *runtimeapi.Device) string {
	return path.Join("/", cmp.Or(d.GetContainerPath(), d.GetHostPath()))
}

// Permissions are those of r, w and m that the device names, each once. An empty field means all three.
func Permissions(d *runtimeapi.Device) string {
	asked := cmp.Or(d.GetPermissions(), allPermissions)
	return strings.Map(func(permission rune) rune {
		if strings.ContainsRune(asked, permission) {
			return permission
		}
		return -1
	}, allPermissions)
}
