package spec

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/spec/mounts"
)

// Container is a resolved request. The core adds its Ref, Labels and PID namespace, and brings its Pod up to date.
type Container struct {
	backend.Container
	// ImageName, ImageRef and StatusMounts are what the container's status reports.
	ImageName, ImageRef string
	StatusMounts        []*runtimeapi.Mount
}

// Container resolves all of a valid request that does not depend on the pod's processes. It touches the
// mounts' sources, so it hangs where one does. It calls stage before each step that may be slow.
func (r *Resolver) Container(ctx context.Context, pod Pod, config *runtimeapi.ContainerConfig, stage func(string)) (*Container, error) {
	settings, handler, security := r.options.Settings, pod.Handler, config.GetLinux().GetSecurityContext()
	stage("reading its image")
	image, err := r.options.Images.Resolve(ctx, config.GetImage().GetImage())
	if err != nil {
		return nil, err
	}
	c := &Container{ImageName: imageName(config.GetImage(), image), ImageRef: imageRef(config.GetImage(), image)}
	c.Pod, c.Config, c.Image = pod.Pod, config, image
	c.Env, c.WorkingDir = Env(config, image.Config, pod.Hostname), WorkingDir(config, image.Config)
	if c.Args, err = Args(config, image.Config); err != nil {
		return nil, err
	}
	if c.StopSignal, err = StopSignal(config.GetStopSignal(), image.Config.StopSignal); err != nil {
		return nil, err
	}
	if c.Resources, err = r.Limits.Fit(config.GetLinux().GetResources()); err != nil {
		return nil, err
	}
	if c.Rlimits, err = rlimitsOf(settings.Rlimits, handler.Settings.BaseSpec); err != nil {
		return nil, err
	}
	if settings.DeviceOwnership {
		c.DeviceUID, c.DeviceGID = uint32(security.GetRunAsUser().GetValue()), uint32(security.GetRunAsGroup().GetValue())
	}
	if handler.Settings.CgroupWritable && !r.Limits.Unified && !security.GetPrivileged() {
		return nil, errclass.Unsupported.Errorf("runtime handler %q has cgroup-writable, which needs cgroup v2: under v1, a container could lift its own limits", handler.Name)
	}
	c.Annotations = passedAnnotations(pod, config)
	if c.Security, err = r.Confine.From(handler.Settings.BaseSpec).Container(security, pod.SELinux); err != nil {
		return nil, err
	}
	if c.User, err = r.users.Resolve(ctx, image, security, security.GetRunAsUsername()); err != nil {
		return nil, err
	}

	stage("resolving its mounts")
	resolved, err := r.mounts(ctx, pod, config.GetMounts(), c.Security.MountLabel)
	if err != nil {
		return nil, err
	}
	if c.Layout, err = r.links.Lay(ctx, r.withVolumesInForce(image), pod.Mounts, resolved); err != nil {
		return nil, err
	}
	c.Mounts, c.StatusMounts = mounts.ArrangeIn(c.Layout, pod.Mounts, resolved), statusMounts(config.GetMounts(), resolved)
	return c, nil
}

// ImageVolumesForced is the warning for a daemon with backend.Facts.ForcesImageVolumes.
const ImageVolumesForced = "ignore-image-volumes has no effect: Docker gives every VOLUME a volume, and no key of daemon.json changes that"

// withVolumesInForce returns the image without the VOLUMEs that are to be ignored. Where the daemon
// makes them anyway they stay, because the pod's mounts must still be laid out around them.
func (r *Resolver) withVolumesInForce(image *backend.Image) *backend.Image {
	if !r.options.Settings.IgnoreImageVolumes || r.options.Facts().ForcesImageVolumes {
		return image
	}
	without := *image
	without.Config.Volumes = nil
	return &without
}

func (r *Resolver) mounts(ctx context.Context, pod Pod, asked []*runtimeapi.Mount, mountLabel string) ([]*runtimeapi.Mount, error) {
	facts, handler := r.options.Facts(), pod.Handler
	// A runtime that does not know ID-mapped mounts would ignore the mappings.
	if !handler.UserNamespaces && slices.ContainsFunc(asked, func(m *runtimeapi.Mount) bool { return len(m.GetUidMappings()) > 0 }) {
		return nil, r.noUserNamespaces("mounts.uidMappings", handler)
	}
	if !handler.RecursiveReadOnly && slices.ContainsFunc(asked, (*runtimeapi.Mount).GetRecursiveReadOnly) {
		return nil, errclass.Unsupported.Errorf("mounts.recursive_read_only: runtime handler %q on %s %s cannot do it (that takes Linux 5.12, runc 1.1 or crun, and on Docker Engine 25)",
			handler.Name, r.options.DaemonName, facts.Version)
	}
	resolver := mounts.Resolver{
		CreateMissing: r.options.CreateMissingHostPaths, CreateUnder: r.options.CreateHostPathsUnder,
		MountLabel: cmp.Or(mountLabel, pod.SELinux.Mount),
		ImageID: func(name string) (string, error) {
			image, err := r.options.Images.Resolve(ctx, name)
			if err != nil {
				return "", err
			}
			return image.ID, nil
		},
	}
	return resolver.Resolve(asked)
}

// statusMounts echoes the paths as they were asked for: kubelet finds the termination log by them.
func statusMounts(asked, resolved []*runtimeapi.Mount) []*runtimeapi.Mount {
	var echoed []*runtimeapi.Mount
	for i := range asked {
		mount := proto.CloneOf(asked[i])
		if volume := resolved[i].GetImage(); volume != nil {
			mount.Image.ImageRef = volume.GetImage()
		}
		echoed = append(echoed, mount)
	}
	return echoed
}
