package docker

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/plugins"
	"github.com/docker/docker/api/types/container"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/dockerinspect"
)

// Describe returns what docker inspect shows, with the keys of a backend.Description.
func (b *Backend) Describe(ctx context.Context, ref backend.Ref) ([]byte, error) {
	d, err := b.daemon()
	if err != nil {
		return nil, err
	}
	var inspected container.InspectResponse
	raw, err := ask(d, "container_inspect", func() (raw []byte, err error) {
		inspected, raw, err = d.api.ContainerInspectWithRaw(ctx, ref.ID, false)
		return raw, err
	})
	if err != nil {
		return nil, err
	}
	if err := dockerinspect.CheckComplete(&inspected, ref.ID); err != nil {
		return nil, err
	}
	description, err := json.Marshal(d.describeContainer(ctx, &inspected))
	if err != nil {
		return nil, err
	}
	var merged map[string]json.RawMessage
	for _, part := range [][]byte{raw, description} {
		if err := json.Unmarshal(part, &merged); err != nil {
			return nil, err
		}
	}
	return json.Marshal(merged)
}

// describeContainer prefers the spec that runs, though Docker does not write an update of the limits to it
// (moby's daemon/update.go).
func (d *daemon) describeContainer(ctx context.Context, inspected *container.InspectResponse) backend.Description {
	description := backend.Description{Image: inspected.Image, SpecLacksLimits: true}
	if description.Spec, description.Runtime = d.runningSpec(ctx, inspected.ID); description.Spec == nil {
		description.RuntimeType = d.shimOf(inspected.HostConfig.Runtime)
		description.Spec, description.SpecIsPartial = d.partialSpec(inspected), true
	}
	description.Snapshotter = inspected.Driver
	return description
}

// shimOf takes a runtime that daemon.json does not list for the name of a shim, as Docker does.
func (d *daemon) shimOf(name string) string {
	if runtime := d.info.Runtimes[name]; runtime.Path == "" {
		return cmp.Or(runtime.Type, name)
	}
	return plugins.RuntimeRuncV2
}

// partialSpec holds what an inspect says. It lacks what Docker adds at the start, such as the seccomp profile and /proc.
func (d *daemon) partialSpec(inspected *container.InspectResponse) *specs.Spec {
	config, host := inspected.Config, inspected.HostConfig
	cgroupsPath := containerInfo{CgroupParent: host.CgroupParent, Systemd: d.info.CgroupDriver == backend.Systemd}.cgroupsPath(inspected.ID)
	spec := &specs.Spec{
		Version: specs.Version, Hostname: config.Hostname, Annotations: host.Annotations,
		Root: &specs.Root{Readonly: host.ReadonlyRootfs},
		Process: &specs.Process{
			Args: append([]string{inspected.Path}, inspected.Args...), Env: config.Env, Cwd: config.WorkingDir, Terminal: config.Tty,
			Capabilities:    &specs.LinuxCapabilities{Bounding: host.CapAdd},
			NoNewPrivileges: slices.Contains(host.SecurityOpt, "no-new-privileges=true"),
			ApparmorProfile: inspected.AppArmorProfile, SelinuxLabel: inspected.ProcessLabel, OOMScoreAdj: &host.OomScoreAdj,
		},
		Linux: &specs.Linux{
			CgroupsPath: cgroupsPath, Resources: &specs.LinuxResources{}, Namespaces: namespacesOf(inspected),
			MaskedPaths: host.MaskedPaths, ReadonlyPaths: host.ReadonlyPaths, MountLabel: inspected.MountLabel,
		},
	}
	_, _ = fmt.Sscanf(config.User, "%d:%d", &spec.Process.User.UID, &spec.Process.User.GID) // No user means root.
	if host.Privileged || slices.Contains(host.DeviceCgroupRules, allDevices) {
		spec.Linux.Resources.Devices = []specs.LinuxDeviceCgroup{{Allow: true, Access: "rwm"}}
	}
	for _, m := range inspected.Mounts {
		options := []string{"rbind", map[bool]string{true: "rw", false: "ro"}[m.RW]}
		if m.Propagation != "" {
			options = append(options, string(m.Propagation))
		}
		spec.Mounts = append(spec.Mounts, specs.Mount{Destination: m.Destination, Source: m.Source, Type: "bind", Options: options})
	}
	slices.SortFunc(spec.Mounts, func(a, b specs.Mount) int { return strings.Compare(a.Destination, b.Destination) })
	return spec
}

// namespacesOf lists the namespaces that are not the node's. An inspect names the container whose network is
// joined, and not whether that is the node's, so the core settles that one.
func namespacesOf(inspected *container.InspectResponse) []specs.LinuxNamespace {
	host := inspected.HostConfig
	var namespaces []specs.LinuxNamespace
	add := func(kind specs.LinuxNamespaceType, nodes bool) {
		if !nodes {
			namespaces = append(namespaces, specs.LinuxNamespace{Type: kind})
		}
	}
	add(specs.MountNamespace, false)
	add(specs.PIDNamespace, host.PidMode.IsHost())
	add(specs.IPCNamespace, host.IpcMode.IsHost())
	add(specs.UTSNamespace, host.UTSMode.IsHost())
	add(specs.CgroupNamespace, !host.CgroupnsMode.IsPrivate())
	return namespaces
}
