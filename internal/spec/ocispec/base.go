package ocispec

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/oci"
	specs "github.com/opencontainers/runtime-spec/specs-go"
)

// start returns a spec to fill in: a copy of a handler's base spec, or containerd's default if that is nil.
// A base spec that leaves out the mounts or the device rules gets the default's.
func (n Node) start(ctx context.Context, id string, base *specs.Spec) (*specs.Spec, error) {
	usual, err := oci.GenerateSpec(namespaces.WithNamespace(ctx, n.Namespace), nil, &containers.Container{ID: id})
	if err != nil {
		return nil, fmt.Errorf("make the default OCI spec: %w", err)
	}
	usual.Process, usual.Annotations = &specs.Process{}, map[string]string{}
	usual.Linux.Namespaces = nil
	if base == nil {
		return usual, nil
	}
	spec := &specs.Spec{
		Process: usual.Process, Root: usual.Root, Annotations: usual.Annotations,
		Linux: &specs.Linux{Resources: &specs.LinuxResources{}},
	}
	if err := overlay(spec, base); err != nil {
		return nil, fmt.Errorf("copy the base OCI spec: %w", err)
	}
	spec.Version, spec.Root.Path = cmp.Or(spec.Version, usual.Version), "rootfs"
	if len(spec.Linux.Resources.Devices) == 0 {
		spec.Linux.Resources.Devices = usual.Linux.Resources.Devices
	}
	if len(spec.Mounts) == 0 {
		spec.Mounts = usual.Mounts
	}
	for i := range spec.Mounts {
		spec.Mounts[i].Destination = path.Clean(spec.Mounts[i].Destination)
	}
	// The pod decides these.
	spec.Hostname, spec.Domainname, spec.Process.Terminal = "", "", false
	spec.Mounts = slices.DeleteFunc(spec.Mounts, func(mount specs.Mount) bool { return mount.Destination == cgroupMount })
	spec.Linux.Namespaces = slices.DeleteFunc(spec.Linux.Namespaces, func(namespace specs.LinuxNamespace) bool {
		return namespace.Type != specs.CgroupNamespace && namespace.Type != specs.TimeNamespace
	})
	return spec, nil
}

// overlay copies, deeply, the fields that from sets. It merges structs and maps, and replaces lists.
func overlay[T specs.Spec | specs.LinuxResources](onto, from *T) error {
	encoded, err := json.Marshal(from)
	if err != nil {
		return err
	}
	return json.Unmarshal(encoded, onto)
}

// overEnv returns env, after the variables of base that it lacks.
func overEnv(base, env []string) []string {
	return append(slices.DeleteFunc(base, func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		return slices.ContainsFunc(env, func(other string) bool { return strings.HasPrefix(other, name+"=") })
	}), env...)
}
