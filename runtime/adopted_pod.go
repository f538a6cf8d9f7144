package runtime

import (
	"context"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/spec/validate"
	"github.com/criserver/criserver/proto/statev1"
)

// refuseSecondCopy is for a kubelet that has yet to list a pod which was adopted after the others.
// kubelet stops a pod's sandbox before it asks for a new one.
func (s *Service) refuseSecondCopy(metadata *runtimeapi.PodSandboxMetadata) error {
	if !s.options.AdoptPods {
		return nil
	}
	for _, p := range s.pods.All() {
		if v := p.View(); v.GetAdopted() && p.ready() == nil && v.GetConfig().GetMetadata().GetUid() == metadata.GetUid() {
			return errclass.Exists.Errorf("%s was adopted from cri-dockerd, and is running with ID %s (stop it first)", v.Name(), v.GetId())
		}
	}
	return nil
}

// learnLogDirectory takes an adopted pod's log directory from the request for a container, as cri-dockerd
// did each time. It kept no record of it.
func (s *Service) learnLogDirectory(ctx context.Context, p *pod, config *runtimeapi.PodSandboxConfig) error {
	if v := p.View(); !v.GetAdopted() || v.GetConfig().GetLogDirectory() != "" || config.GetLogDirectory() == "" {
		return nil
	}
	if err := validate.LogDirectory(config); err != nil {
		return err
	}
	unlock, err := p.Exclusive(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if err := p.ready(); err != nil {
		return err
	}
	return s.pods.Intend(p, func(r *statev1.Pod) { r.Config.LogDirectory = config.GetLogDirectory() })
}

// releaseAdopted removes what cri-dockerd keeps until a pod's removal: its files, and the pause container
// of a pod that it had stopped. The caller holds the pod's lock.
func (s *Service) releaseAdopted(ctx context.Context, p *pod) error {
	if !p.View().GetAdopted() {
		return nil
	}
	if err := s.lockAndRemovePause(ctx, p); err != nil {
		return err
	}
	if err := s.system.criDockerd.Release(ctx, p.View().GetId()); err != nil {
		p.Log().WithError(err).Warn("Cannot remove cri-dockerd's files for the pod")
	}
	return nil
}
