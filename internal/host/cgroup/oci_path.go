package cgroup

import (
	"path"
	"strings"
)

// ResolveOCIPath turns the cgroupsPath of an OCI spec into a path in the hierarchy, and reports whether
// that is a systemd scope, which a spec names as slice:prefix:name. The path is empty if the slice is not valid.
func ResolveOCIPath(cgroupsPath string) (resolved string, scope bool) {
	parts := strings.Split(cgroupsPath, ":")
	if path.IsAbs(cgroupsPath) || len(parts) != 3 {
		return cgroupsPath, false
	}
	slice, err := ExpandSlice(parts[0])
	if err != nil {
		return "", false
	}
	return path.Join(slice, parts[1]+"-"+parts[2]+".scope"), true
}
