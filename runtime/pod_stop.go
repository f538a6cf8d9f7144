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
	return &runtimeapi.StopPodSandboxResponse{}, s.endPod(ctx, request.GetPodSandboxId(), s.lockAndStopPod)
}

// RemovePodSandbox stops the pod if need be, and removes it with its containers.
func (s *Service) RemovePodSandbox(ctx context.Context, request *runtimeapi.RemovePodSandboxRequest) (*runtimeapi.RemovePodSandboxResponse, error) {
	return &runtimeapi.RemovePodSandboxResponse{}, s.endPod(ctx, request.GetPodSandboxId(), s.pods.Remove)
}

// endPod runs a stop or a removal, and meanwhile interrupts any create or start that keeps the pod's lock from it.
func (s *Service) endPod(ctx context.Context, id string, end func(context.Context, *pod) error) error {
	p, err := s.findPod(id)
	if err != nil {
		return errclass.NotFound.Ignore(err)
	}
	// The wait for the lock is detached too: crictl gives up after 2 s, before any start is interrupted.
	return s.runner.Detach(ctx, func(ctx context.Context) error {
		defer s.interruptPod(ctx, p)()
		return end(ctx, p)
	})
}

func (s *Service) lockAndStopPod(ctx context.Context, p *pod) error {
	unlock, err := p.Exclusive(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if p.Gone() {
		return nil
	}
	return s.stopPod(ctx, p)
}

// stopPod needs the pod's lock.
func (s *Service) stopPod(ctx context.Context, p *pod) error {
	phase := p.View().GetPhase()
	if phase == statev1.Pod_READY || phase == statev1.Pod_BROKEN {
		s.pods.Record(p, func(r *statev1.Pod) { r.Phase, r.NriStopPending = statev1.Pod_STOPPING, s.plugins != nil })
	}
	// Even a stopped pod may have a process: a start that the server sent before it crashed can land late.
	if err := p.eachContainer(func(c *container) error { return s.stopContainer(ctx, c, 0) }); err != nil {
		return err
	}
	s.announcePodStopping(ctx, p)
	if phase == statev1.Pod_STOPPED {
		return nil
	}
	if err := s.dismantle(ctx, p); err != nil {
		return err
	}
	if p.View().GetPhase() == statev1.Pod_STOPPING {
		s.pods.Record(p, func(r *statev1.Pod) { r.Phase = statev1.Pod_STOPPED })
		s.announcePodStopped(p)
	}
	return nil
}

// dismantle frees the pod's pause container, addresses and namespaces. The pinned network namespace lets
// CNI DEL run beside the pause container's removal, and stays until a DEL has succeeded.
func (s *Service) dismantle(ctx context.Context, p *pod) error {
	v := p.View()
	var beside errgroup.Group
	beside.Go(func() error { return s.lockAndRemovePause(ctx, p) })
	if s.sandboxed(v) {
		_ = beside.Wait() // As it ends, Kata takes its filters off the interface that DEL removes.
	}
	delErr := s.deleteFromNetwork(ctx, v)
	pauseErr := beside.Wait()
	if delErr != nil {
		return errors.Join(fmt.Errorf("release the pod's network: %w", delErr), pauseErr)
	}
	if v.GetAttachment() != nil {
		s.pods.Record(p, func(r *statev1.Pod) { r.Attachment, r.Ips = nil, nil })
	}
	return errors.Join(pauseErr, s.releaseRunFiles(v))
}

// teardownPod frees all that a pod may hold. It is also the undo of a create.
func (s *Service) teardownPod(ctx context.Context, p *pod) error {
	if err := s.stopPod(ctx, p); err != nil {
		if p.View().GetPhase() == statev1.Pod_CREATING {
			// It may still hold an address, so it must be listed.
			s.pods.Record(p, func(r *statev1.Pod) { r.Phase = statev1.Pod_REMOVING })
		}
		return err
	}
	if len(p.containers()) > 0 {
		s.pods.Record(p, func(r *statev1.Pod) { r.Phase = statev1.Pod_REMOVING })
		if err := p.eachContainer(func(c *container) error { return s.containers.Remove(ctx, c) }); err != nil {
			return err
		}
	}
	if err := s.releaseAdopted(ctx, p); err != nil {
		return err
	}
	s.backend.ReleasePod(ctx, p.Key())
	return nil
}

func (s *Service) podRemoved(ctx context.Context, p *pod, last *podView) {
	last.selinux().Release()
	s.announcePodRemoved(ctx, p, last)
}
