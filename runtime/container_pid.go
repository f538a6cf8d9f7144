package runtime

import (
	"context"
	"errors"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/proto/statev1"
)

// joinPIDNamespace finds the process whose PID namespace a new container joins. The caller shares the pod's lock.
func (s *Service) joinPIDNamespace(ctx context.Context, p *pod, request *backend.Container) error {
	options := request.Config.GetLinux().GetSecurityContext().GetNamespaceOptions()
	request.PIDMode = options.GetPid()
	switch {
	case request.PIDMode == runtimeapi.NamespaceMode_TARGET:
		target, err := s.running(options.GetTargetId())
		if err != nil {
			return errclass.Invalid.Errorf("namespace_options.target_id: %w", err)
		}
		v := target.View()
		if target.pod != p {
			return errclass.Invalid.Errorf("namespace_options.target_id: container %s is in another pod", v.GetId())
		}
		request.JoinID, request.JoinPID = v.GetId(), int(v.GetPid())
	case request.PIDMode != runtimeapi.NamespaceMode_POD:
	case p.View().security().GetNamespaceOptions().GetPid() == nodeMode:
		request.PIDMode = nodeMode
	default:
		if err := s.ensurePause(ctx, p); err != nil {
			return err
		}
		request.JoinID, request.JoinPID = p.View().GetPauseId(), int(p.View().GetPausePid())
	}
	return nil
}

func (s *Service) dependOnPause(p *pod) error {
	if err := s.pods.Intend(p, func(r *statev1.Pod) { r.PauseOptional = false }); err != nil {
		return err
	}
	go s.checkPod(p) // If it has just died, the check of that event took it for optional.
	return nil
}

// ensurePause starts a pause container when the first container asks for the PID namespace of a pod that has none.
func (s *Service) ensurePause(ctx context.Context, p *pod) error {
	unlock, err := s.takePauseLock(ctx, p)
	if err != nil {
		return err
	}
	defer unlock()
	switch v := p.View(); {
	case v.GetPausePid() == 0:
	case !v.GetPauseOptional():
		return nil
	default:
		// A late one will do if it still runs. From then on the pod depends on it.
		fault, err := s.faultOf(ctx, v)
		if err != nil {
			return err
		}
		if fault == "" {
			return s.dependOnPause(p)
		}
	}
	if err := s.removePause(ctx, p); err != nil { // A crash may have left half of one.
		return err
	}
	if err := s.pods.Intend(p, func(r *statev1.Pod) { r.HasPause = true }); err != nil {
		return err
	}
	if err := s.addPause(ctx, p); err != nil {
		return errors.Join(err, s.removePause(ctx, p))
	}
	return nil
}
