package runtime

import (
	"cmp"
	"context"
	"fmt"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/spec"
	"github.com/criserver/criserver/internal/spec/validate"
	"github.com/criserver/criserver/proto/statev1"
)

// UpdateContainerResources changes the limits that the request sets, and leaves the others.
func (s *Service) UpdateContainerResources(ctx context.Context, request *runtimeapi.UpdateContainerResourcesRequest) (*runtimeapi.UpdateContainerResourcesResponse, error) {
	if err := validate.Update(request); err != nil {
		return nil, err
	}
	c, err := s.findContainer(request.GetContainerId())
	if err != nil {
		return nil, err
	}
	return &runtimeapi.UpdateContainerResourcesResponse{}, s.daemon.Guard(ctx, func(ctx context.Context) error {
		update, others, err := s.plugins.Updating(ctx, c.pod.View().Pod, c.View().Container, request.GetLinux())
		if err != nil {
			return err
		}
		if err := s.applyUpdates(ctx, others); err != nil {
			return err
		}
		if err := s.updateResources(ctx, c, update); err != nil {
			return err
		}
		s.plugins.Updated(ctx, c.pod.View().Pod, c.View().Container)
		return nil
	})
}

func (s *Service) updateResources(ctx context.Context, c *container, update *runtimeapi.LinuxContainerResources) error {
	unlock, err := c.Exclusive(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	v := c.View()
	if c.Gone() || v.GetPhase() == statev1.Container_EXITED {
		return notRunning(v)
	}
	wanted, err := s.resolver.Limits.Fit(spec.MergeResources(v.GetResources(), update))
	if err != nil {
		return err
	}
	if err := validate.Limits("linux", wanted); err != nil {
		return err
	}
	if err := s.containers.Intend(c, func(r *statev1.Container) { r.PendingResources = wanted }); err != nil {
		return err
	}
	return s.runner.Detach(ctx, func(ctx context.Context) error { return s.settleResources(ctx, c) })
}

// settleResources applies a pending update. A runtime sets limits one by one, so after a failure the
// old ones are put back, and the status stays true. If the daemon is away, the update stays pending.
func (s *Service) settleResources(ctx context.Context, c *container) error {
	v := c.View()
	wanted := v.GetPendingResources()
	if wanted == nil {
		return nil
	}
	err := s.backend.Update(ctx, s.ref(c), wanted)
	newScore := wanted.GetOomScoreAdj() != v.GetResources().GetOomScoreAdj()
	if err == nil && newScore && v.running() {
		err = s.system.setOOMScore(v.GetId(), int(v.GetPid()), wanted.GetOomScoreAdj())
	}
	if err == nil {
		s.containers.Record(c, func(r *statev1.Container) {
			r.Resources, r.PendingResources = wanted, nil
			r.OomScoreOutdated = r.OomScoreOutdated || newScore && !v.running()
		})
		return nil
	}
	if ctx.Err() == nil && errclass.Unavailable.Ignore(err) != nil {
		if err := s.backend.Update(ctx, s.ref(c), v.GetResources()); err != nil {
			c.Log().WithError(err).Warn("Could not restore the limits after a failed update")
		}
		s.containers.Record(c, func(r *statev1.Container) { r.PendingResources = nil })
	}
	return fmt.Errorf("update container %s: %w", v.GetId(), err)
}

// UpdatePodSandboxResources records a pod's new totals and tells NRI plugins. kubelet owns the pod's
// cgroup, and has changed it already.
func (s *Service) UpdatePodSandboxResources(ctx context.Context, request *runtimeapi.UpdatePodSandboxResourcesRequest) (*runtimeapi.UpdatePodSandboxResourcesResponse, error) {
	if err := validate.Resources("resources", request.GetResources()); err != nil {
		return nil, err
	}
	if err := validate.Resources("overhead", request.GetOverhead()); err != nil {
		return nil, err
	}
	p, err := s.findPod(request.GetPodSandboxId())
	if err != nil {
		return nil, err
	}
	unlock, err := p.Exclusive(ctx)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if err := p.ready(); err != nil {
		return nil, err
	}
	if err := s.plugins.UpdatingPod(ctx, p.View().Pod, request.GetOverhead(), request.GetResources()); err != nil {
		return nil, err
	}
	err = s.pods.Intend(p, func(r *statev1.Pod) {
		r.Config.Linux = cmp.Or(r.Config.Linux, &runtimeapi.LinuxPodSandboxConfig{})
		r.Config.Linux.Overhead, r.Config.Linux.Resources = request.GetOverhead(), request.GetResources()
	})
	if err != nil {
		return nil, err
	}
	s.plugins.UpdatedPod(ctx, p.View().Pod)
	return &runtimeapi.UpdatePodSandboxResourcesResponse{}, nil
}
