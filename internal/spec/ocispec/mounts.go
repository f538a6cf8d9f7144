package ocispec

import (
	"path"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

const cgroupMount = "/sys/fs/cgroup"

// addMounts puts the requested mounts after the default ones, and drops the defaults that they replace.
func addMounts(spec *specs.Spec, pod *backend.Pod, mounts []*runtimeapi.Mount) {
	spec.Mounts = append(spec.Mounts, specs.Mount{
		Destination: cgroupMount, Type: "cgroup", Source: "cgroup",
		Options: []string{"nosuid", "noexec", "nodev", "relatime", "ro"},
	})
	sys := slices.IndexFunc(spec.Mounts, func(mount specs.Mount) bool { return mount.Destination == "/sys" })
	if pod.Namespaces.User != "" && pod.Namespaces.Net == "" && sys >= 0 {
		// Only the owner of a network namespace may mount sysfs.
		spec.Mounts[sys] = specs.Mount{Destination: "/sys", Type: "bind", Source: "/sys", Options: []string{"rbind", "rro", "nosuid", "nodev", "noexec"}}
	}
	// A tmpfs on /run would hide what the image has there.
	replaced := map[string]bool{"/run": true}
	for _, mount := range mounts {
		replaced[path.Clean(mount.GetContainerPath())] = true
	}
	spec.Mounts = slices.DeleteFunc(spec.Mounts, func(mount specs.Mount) bool {
		return replaced[mount.Destination] || replaced["/dev"] && strings.HasPrefix(mount.Destination, "/dev/")
	})

	depth := func(mount *runtimeapi.Mount) int {
		return strings.Count(strings.TrimSuffix(path.Clean(mount.GetContainerPath()), "/"), "/")
	}
	parentsFirst := func(a, b *runtimeapi.Mount) int { return depth(a) - depth(b) }
	for _, mount := range slices.SortedStableFunc(slices.Values(mounts), parentsFirst) {
		propagation := PropagationOption(mount.GetPropagation())
		if propagation != "rprivate" && spec.Linux.RootfsPropagation != "rshared" {
			spec.Linux.RootfsPropagation = propagation
		}
		spec.Mounts = append(spec.Mounts, specs.Mount{
			Destination: mount.GetContainerPath(),
			Type:        "bind",
			Source:      mount.GetHostPath(),
			Options:     slices.Concat([]string{"rbind", propagation}, accessOptions(mount), mount.GetMountOptions()),
			UIDMappings: Mappings(mount.GetUidMappings()),
			GIDMappings: Mappings(mount.GetGidMappings()),
		})
	}
}

// PropagationOption names a propagation as mount(8), the OCI spec and Docker all do.
func PropagationOption(propagation runtimeapi.MountPropagation) string {
	switch propagation {
	case runtimeapi.MountPropagation_PROPAGATION_BIDIRECTIONAL:
		return "rshared"
	case runtimeapi.MountPropagation_PROPAGATION_HOST_TO_CONTAINER:
		return "rslave"
	default:
		return "rprivate"
	}
}

func accessOptions(mount *runtimeapi.Mount) []string {
	switch {
	case mount.GetRecursiveReadOnly():
		return []string{"ro", "rro"}
	case mount.GetReadonly():
		return []string{"ro"}
	default:
		return []string{"rw"}
	}
}
