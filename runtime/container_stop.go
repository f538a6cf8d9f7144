package runtime

import (
	"context"
	"fmt"
	"math"
	"syscall"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/proto/statev1"
)

// recheckEvery makes a stop independent of the daemon's events, which may be dropped.
const recheckEvery = time.Second

// StopContainer sends the stop signal, and SIGKILL after the grace period. An absent container is stopped already.
func (s *Service) StopContainer(ctx context.Context, request *runtimeapi.StopContainerRequest) (*runtimeapi.StopContainerResponse, error) {
	c, err := s.findContainer(request.GetContainerId())
	if err != nil {
		return &runtimeapi.StopContainerResponse{}, errclass.NotFound.Ignore(err)
	}
	run := s.link.Guard
	if c.view.Load().GetPhase() == statev1.Container_STARTING {
		run = s.detach // The caller may give up before a start that hangs is interrupted.
	}
	return &runtimeapi.StopContainerResponse{}, run(ctx, func(ctx context.Context) error {
		return s.stopContainer(ctx, c, seconds(request.GetTimeout()))
	})
}

// RemoveContainer kills the container if need be, and removes it.
func (s *Service) RemoveContainer(ctx context.Context, request *runtimeapi.RemoveContainerRequest) (*runtimeapi.RemoveContainerResponse, error) {
	c, err := s.findContainer(request.GetContainerId())
	if err != nil {
		return &runtimeapi.RemoveContainerResponse{}, errclass.NotFound.Ignore(err)
	}
	return &runtimeapi.RemoveContainerResponse{}, s.detach(ctx, func(ctx context.Context) error {
		if err := s.stopContainer(ctx, c, 0); err != nil {
			return err
		}
		defer s.interruptContainer(ctx, c, 0)()
		return s.removeContainer(ctx, c)
	})
}

func seconds(count int64) time.Duration {
	return time.Duration(min(max(count, 0), math.MaxInt64/int64(time.Second))) * time.Second
}

// stopContainer holds no lock while it waits, so a shorter grace period can overtake a longer one.
func (s *Service) stopContainer(ctx context.Context, c *container, grace time.Duration) error {
	grace, err := s.settleStart(ctx, c, grace)
	if err != nil {
		return err
	}
	v := c.view.Load()
	if !v.running() {
		return nil
	}
	if grace > 0 {
		if !c.askedToStop.Swap(true) {
			if err := s.signal(ctx, c, syscall.Signal(v.GetStopSignal())); err != nil {
				c.askedToStop.Store(false)
				return err
			}
		}
		if ended, err := s.awaitEnd(ctx, c, time.After(grace)); ended || err != nil {
			return err
		}
	}
	c.noteKill()
	defer interruptExecs(ctx, c)()
	if err := s.signal(ctx, c, syscall.SIGKILL); err != nil {
		return err
	}
	_, err = s.awaitEnd(ctx, c, nil)
	return err
}

// settleStart waits until the daemon says what became of a start, and interrupts that after the grace period.
func (s *Service) settleStart(ctx context.Context, c *container, grace time.Duration) (graceLeft time.Duration, err error) {
	if c.view.Load().GetPhase() != statev1.Container_STARTING {
		return grace, nil
	}
	began := time.Now()
	defer s.interruptContainer(ctx, c, grace)()
	err = c.lock.exclusive(ctx, func() error { return s.check(ctx, c) })
	return grace - time.Since(began), err
}

func (s *Service) signal(ctx context.Context, c *container, signal syscall.Signal) error {
	if host.Signal(ctx, int(c.hostPID.Load()), c.view.Load().GetId(), signal) {
		return nil
	}
	if err := errclass.NotFound.Ignore(s.backend.Signal(ctx, s.ref(c), signal)); err != nil {
		return fmt.Errorf("signal container %s: %w", c.view.Load().GetId(), err)
	}
	return nil
}

func (s *Service) awaitEnd(ctx context.Context, c *container, timeout <-chan time.Time) (ended bool, err error) {
	recheck := time.NewTicker(recheckEvery)
	defer recheck.Stop()
	for {
		select {
		case <-c.ended:
			return true, nil
		case <-timeout:
			return false, nil
		case <-recheck.C:
			s.checkSoon(c)
		case <-ctx.Done():
			return false, fmt.Errorf("container %s has not exited yet: %w", c.view.Load().GetId(), ctx.Err())
		}
	}
}

func (s *Service) removeContainer(ctx context.Context, c *container) error {
	return c.lock.exclusive(ctx, func() error { return s.removeLocked(ctx, c) })
}

func (s *Service) removeLocked(ctx context.Context, c *container) error {
	if c.gone.Load() {
		return nil
	}
	v := c.view.Load()
	if v.visible() && !v.GetRemoving() {
		s.note(c, func(r *statev1.Container) { r.Removing = true })
	}
	if follower := c.follower.Swap(nil); follower != nil {
		follower.Close()
	}
	c.endOOMWatch(false)
	s.options.Stats.Forget(v.GetId())
	if err := s.backend.Remove(ctx, s.ref(c)); err != nil {
		return fmt.Errorf("remove container %s: %w", v.GetId(), err)
	}
	if err := s.store.Containers.Delete(c.key); err != nil {
		return err
	}
	s.registry.dropContainer(c)
	s.containerNames.Release(containerName(v.GetPodId(), v.GetMetadata()), v.GetId())
	c.end()
	if v.visible() || c.announced.Load() {
		s.applyUpdatesSoon(s.plugins.Removed(ctx, c.pod.view.Load().Pod, v.Container))
	}
	if v.visible() {
		s.emit(c.pod, v.GetId(), runtimeapi.ContainerEventType_CONTAINER_DELETED_EVENT)
	}
	return nil
}
