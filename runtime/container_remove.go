package runtime

import (
	"context"
	"fmt"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/proto/statev1"
)

// RemoveContainer kills the container if need be, and removes it.
func (s *Service) RemoveContainer(ctx context.Context, request *runtimeapi.RemoveContainerRequest) (*runtimeapi.RemoveContainerResponse, error) {
	c, err := s.findContainer(request.GetContainerId())
	if err != nil {
		return &runtimeapi.RemoveContainerResponse{}, errclass.NotFound.Ignore(err)
	}
	return &runtimeapi.RemoveContainerResponse{}, s.runner.Detach(ctx, func(ctx context.Context) error {
		if err := s.stopContainer(ctx, c, 0); err != nil {
			return err
		}
		defer s.interruptContainer(ctx, c, 0)()
		return s.containers.Remove(ctx, c)
	})
}

// teardownContainer frees all that a container may hold. It is also the undo of a create.
func (s *Service) teardownContainer(ctx context.Context, c *container) error {
	v := c.View()
	if v.Visible() && !v.BeingRemoved() {
		s.containers.Record(c, func(r *statev1.Container) { r.Removing = true })
	}
	c.closeLog()
	c.closeOOMWatch()
	s.options.Stats.Forget(v.GetId())
	if err := s.backend.Remove(ctx, s.ref(c)); err != nil {
		return fmt.Errorf("remove container %s: %w", v.GetId(), err)
	}
	unlinkLog(v)
	return nil
}

func (s *Service) containerRemoved(ctx context.Context, c *container, last *containerView) {
	c.pod.drop(c)
	c.end()
	s.announceRemoved(ctx, c, last)
}
