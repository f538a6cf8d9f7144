package runtime

import (
	"context"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/spec"
)

// planContainer resolves all of a request that does not depend on the pod's processes.
func (s *Service) planContainer(ctx context.Context, v *podView, config *runtimeapi.ContainerConfig, stage func(string)) (*backend.Container, error) {
	security := config.GetLinux().GetSecurityContext()
	stage("reading its image")
	image, err := s.options.Images.Resolve(ctx, config.GetImage().GetImage())
	if err != nil {
		return nil, err
	}
	plan := &backend.Container{Config: config, Process: backend.Process{
		Image: image, Env: spec.Env(config, image.Config, v.GetHostname()), WorkingDir: spec.WorkingDir(config, image.Config),
	}}
	if plan.Args, err = spec.Args(config, image.Config); err != nil {
		return nil, err
	}
	if plan.StopSignal, err = spec.StopSignal(config.GetStopSignal(), image.Config.StopSignal); err != nil {
		return nil, err
	}
	if plan.Resources, err = s.limits.Fit(config.GetLinux().GetResources()); err != nil {
		return nil, err
	}
	if plan.Security, err = s.confine.Container(security, v.selinux()); err != nil {
		return nil, err
	}
	if plan.User, err = s.users.Resolve(ctx, image, security, security.GetRunAsUsername()); err != nil {
		return nil, err
	}
	stage("resolving its mounts")
	if plan.Mounts, err = s.resolveMounts(ctx, v, config.GetMounts(), plan.Security.MountLabel); err != nil {
		return nil, err
	}
	plan.Layout, err = s.imageLinks.Lay(ctx, image, s.podMounts(v, security.GetReadonlyRootfs()), plan.Mounts)
	return plan, err
}
