package runtime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/proto/statev1"
)

var errInterrupted = errclass.WrongState.Errorf("the container was stopped before its start had finished")

// StartContainer starts a created container.
func (s *Service) StartContainer(ctx context.Context, request *runtimeapi.StartContainerRequest) (*runtimeapi.StartContainerResponse, error) {
	c, err := s.findContainer(request.GetContainerId())
	if err != nil {
		return nil, err
	}
	return &runtimeapi.StartContainerResponse{}, s.daemon.Guard(ctx, func(ctx context.Context) error { return s.lockAndStart(ctx, c) })
}

// lockAndStart starts nothing for a caller that leaves while it waits for the lock. After that the start goes on without it.
func (s *Service) lockAndStart(ctx context.Context, c *container) error {
	unlock, err := c.lockInReadyPod(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	return s.runner.Detach(ctx, func(ctx context.Context) error { return s.start(ctx, c) })
}

func (s *Service) start(ctx context.Context, c *container) error {
	defer s.starts.begin()()
	ctx, done := c.interruptible(ctx)
	defer done()
	if err := s.admitStart(ctx, c); err != nil {
		return err
	}
	s.containers.Used(c)
	if err := s.openLog(c); err != nil {
		return err
	}
	if err := s.intendStart(c); err != nil {
		return err
	}
	started, err := s.startTask(ctx, c)
	if err != nil {
		return fmt.Errorf("start container %s: %w", c.View().GetId(), s.failStart(ctx, c, err))
	}
	s.applyState(ctx, c, started)
	s.queueLatePause(c.pod)
	return nil
}

func (s *Service) admitStart(ctx context.Context, c *container) error {
	if c.View().GetPhase() == statev1.Container_STARTING {
		// An earlier start was cut short, and a slow daemon has yet to say what became of it.
		if err := s.containers.Settle(ctx, c); err != nil {
			return err
		}
	}
	switch v := c.View(); {
	case c.Gone():
		return errclass.NotFound.Errorf("container %q not found", v.GetId())
	case v.GetPhase() != statev1.Container_CREATED || v.BeingRemoved():
		return errclass.WrongState.Errorf("container %s is %s, and only a created container can be started", v.GetId(), v.GetPhase())
	}
	return nil
}

func (s *Service) intendStart(c *container) error {
	c.interrupted.Store(false)
	c.killedAt.Store(nil)
	return s.containers.Intend(c, func(r *statev1.Container) { r.Phase, r.OomKillsBefore = statev1.Container_STARTING, new(uint64) })
}

func (s *Service) startTask(ctx context.Context, c *container) (backend.State, error) {
	began := time.Now()
	oom, err := s.beginOOMWatch(ctx, c)
	if err != nil {
		return backend.State{}, err
	}
	if err := s.plugins.Starting(ctx, c.pod.View().Pod, c.View().Container); err != nil {
		return backend.State{}, err
	}
	started, err := s.startInDaemon(ctx, s.ref(c), func(int) { oom.Refresh() })
	started.StartedAt = cmp.Or(started.StartedAt, began)
	return started, err
}

// startInDaemon starts a container or a pause container.
func (s *Service) startInDaemon(ctx context.Context, ref backend.Ref, created func(pid int)) (backend.State, error) {
	if !s.options.PrimeCgroupLock {
		return s.backend.StartTask(ctx, ref, created)
	}
	end := s.system.primeCgroupLock()
	defer end()
	return s.backend.StartTask(ctx, ref, func(pid int) {
		end()
		created(pid)
	})
}

// failStart records what became of a start that returned an error, and returns the error to report.
func (s *Service) failStart(ctx context.Context, c *container, err error) error {
	mayBeRunning := ctx.Err() != nil || errors.Is(err, errclass.Unavailable)
	if c.interrupted.Load() {
		err = errInterrupted
	}
	if mayBeRunning {
		s.containers.CheckSoon(c) // The record stays STARTING until the daemon can say.
	} else {
		s.recordExit(ctx, c, startFailure(err.Error()))
	}
	return err
}
