package runtime

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/proto/statev1"
)

// StopPodSandbox kills the pod's processes and frees its addresses. An absent pod is stopped already.
func (s *Service) StopPodSandbox(ctx context.Context, request *runtimeapi.StopPodSandboxRequest) (*runtimeapi.StopPodSandboxResponse, error) {
	return &runtimeapi.StopPodSandboxResponse{}, s.endPod(ctx, request.GetPodSandboxId(), s.stopPod)
}

// RemovePodSandbox stops the pod if need be, and removes it with its containers.
func (s *Service) RemovePodSandbox(ctx context.Context, request *runtimeapi.RemovePodSandboxRequest) (*runtimeapi.RemovePodSandboxResponse, error) {
	return &runtimeapi.RemovePodSandboxResponse{}, s.endPod(ctx, request.GetPodSandboxId(), s.removePod)
}

// endPod runs a stop or a removal under the pod's lock, which it takes from any start that hangs.
func (s *Service) endPod(ctx context.Context, id string, end func(context.Context, *pod) error) error {
	p, err := s.findPod(id)
	if err != nil {
		return errclass.NotFound.Ignore(err)
	}
	// The wait for the lock is detached too: crictl gives up after 2 s, before any start is interrupted.
	return s.detach(ctx, func(ctx context.Context) error {
		defer s.interruptPod(ctx, p)()
		return p.lock.exclusive(ctx, func() error { return end(ctx, p) })
	})
}

// stopPod needs the pod's lock.
func (s *Service) stopPod(ctx context.Context, p *pod) error {
	v := p.view.Load()
	if p.gone.Load() {
		return nil
	}
	if v.GetPhase() == statev1.Pod_READY || v.GetPhase() == statev1.Pod_BROKEN {
		s.notePod(p, func(r *statev1.Pod) { r.Phase, r.NriStopPending = statev1.Pod_STOPPING, s.plugins != nil })
	}
	// Even a stopped pod may have a process: a start that a dead predecessor sent can land late.
	if err := s.eachContainer(p, func(c *container) error { return s.stopContainer(ctx, c, 0) }); err != nil {
		return err
	}
	s.announceStop(ctx, p)
	if v.GetPhase() == statev1.Pod_STOPPED {
		return nil
	}
	if err := s.dismantle(ctx, p); err != nil {
		return err
	}
	if p.view.Load().GetPhase() == statev1.Pod_STOPPING {
		s.notePod(p, func(r *statev1.Pod) { r.Phase = statev1.Pod_STOPPED })
		s.emit(p, v.GetId(), runtimeapi.ContainerEventType_CONTAINER_STOPPED_EVENT)
		p.log().Info("Pod is stopped")
	}
	return nil
}

// dismantle frees what a pod holds. The pinned namespace lets CNI DEL run beside the pause
// container's removal, and stays until a DEL has succeeded.
func (s *Service) dismantle(ctx context.Context, p *pod) error {
	v := p.view.Load()
	var beside errgroup.Group
	beside.Go(func() error { return s.removePause(ctx, p) })
	var delErr error
	switch {
	case v.GetAttachment() == nil:
	case v.GetRebuilt():
		delErr = s.options.CNI.DelCached(ctx, v.GetId())
	default:
		delErr = s.options.CNI.Del(ctx, v.attachment())
	}
	pauseErr := beside.Wait()
	if delErr != nil {
		return errors.Join(fmt.Errorf("release the pod's network: %w", delErr), pauseErr)
	}
	if v.GetAttachment() != nil {
		s.notePod(p, func(r *statev1.Pod) { r.Attachment, r.Ips = nil, nil })
	}
	return errors.Join(pauseErr, s.releaseRunFiles(v))
}

// removePod needs the pod's lock.
func (s *Service) removePod(ctx context.Context, p *pod) error {
	if p.gone.Load() {
		return nil
	}
	v := p.view.Load()
	if err := s.stopPod(ctx, p); err != nil {
		if v.GetPhase() == statev1.Pod_CREATING {
			// It may still hold an address, so it must be listed.
			s.notePod(p, func(r *statev1.Pod) { r.Phase = statev1.Pod_REMOVING })
		}
		return err
	}
	if len(s.registry.containersOf(p)) > 0 {
		s.notePod(p, func(r *statev1.Pod) { r.Phase = statev1.Pod_REMOVING })
		if err := s.eachContainer(p, func(c *container) error { return s.removeContainer(ctx, c) }); err != nil {
			return err
		}
	}
	s.backend.ReleasePod(ctx, p.key)
	if err := s.store.Pods.Delete(p.key); err != nil {
		return err
	}
	s.registry.dropPod(p)
	s.podNames.Release(podName(v.GetConfig().GetMetadata()), v.GetId())
	s.options.Stats.Forget(v.GetId())
	v.selinux().Release()
	if v.visible() || p.announced.Load() {
		s.plugins.RemovePod(ctx, v.Pod)
	}
	if v.visible() {
		s.emit(p, v.GetId(), runtimeapi.ContainerEventType_CONTAINER_DELETED_EVENT)
		p.log().Info("Pod is removed")
	}
	return nil
}

func (s *Service) eachContainer(p *pod, work func(*container) error) error {
	var group errgroup.Group
	for _, c := range s.registry.containersOf(p) {
		group.Go(func() error { return work(c) })
	}
	return group.Wait()
}
