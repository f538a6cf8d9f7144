package runtime

import (
	"context"
	"fmt"
	"math"
	"syscall"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/proto/statev1"
)

const (
	// recheckEvery makes a stop independent of the daemon's events, which may be dropped.
	recheckEvery = time.Second
	// failedRechecks is how many rechecks in a row may find the daemon failing before a kill reports its error.
	failedRechecks = 3
)

// StopContainer sends the stop signal, and SIGKILL after the grace period. An absent container is stopped already.
func (s *Service) StopContainer(ctx context.Context, request *runtimeapi.StopContainerRequest) (*runtimeapi.StopContainerResponse, error) {
	c, err := s.findContainer(request.GetContainerId())
	if err != nil {
		return &runtimeapi.StopContainerResponse{}, errclass.NotFound.Ignore(err)
	}
	run := s.daemon.Guard
	if c.View().GetPhase() == statev1.Container_STARTING {
		run = s.runner.Detach // The caller may give up before a start that hangs is interrupted.
	}
	return &runtimeapi.StopContainerResponse{}, run(ctx, func(ctx context.Context) error {
		return s.stopContainer(ctx, c, seconds(request.GetTimeout()))
	})
}

func seconds(count int64) time.Duration {
	return time.Duration(min(max(count, 0), math.MaxInt64/int64(time.Second))) * time.Second
}

// stopContainer holds no lock while it waits, so a shorter grace period can overtake a longer one.
func (s *Service) stopContainer(ctx context.Context, c *container, grace time.Duration) error {
	defer s.interruptLatePause(ctx, c.pod, 0)() // It shares the container's shim.
	grace, err := s.settleStart(ctx, c, grace)
	if err != nil {
		return err
	}
	v := c.View()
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
	c.markKilled()
	defer s.interruptExecs(ctx, c)()
	if err := s.signal(ctx, c, syscall.SIGKILL); err != nil {
		return err
	}
	_, err = s.awaitEnd(ctx, c, nil)
	return err
}

// settleStart waits until the daemon says what became of a start, and interrupts that after the grace period.
func (s *Service) settleStart(ctx context.Context, c *container, grace time.Duration) (graceLeft time.Duration, err error) {
	if c.View().GetPhase() != statev1.Container_STARTING {
		return grace, nil
	}
	began := time.Now()
	defer s.interruptContainer(ctx, c, grace)()
	unlock, err := c.Exclusive(ctx)
	if err != nil {
		return 0, err
	}
	defer unlock()
	err = s.containers.Settle(ctx, c)
	return grace - time.Since(began), err
}

// signal asks the daemon only where the process cannot be signalled directly.
func (s *Service) signal(ctx context.Context, c *container, signal syscall.Signal) error {
	if s.system.signal(ctx, int(c.hostPID.Load()), c.View().GetId(), signal) {
		return nil
	}
	if err := errclass.NotFound.Ignore(s.backend.Signal(ctx, s.ref(c), signal)); err != nil {
		return fmt.Errorf("signal container %s: %w", c.View().GetId(), err)
	}
	return nil
}

// awaitEnd waits for the end of the grace period, or, with a nil timeout, for a killed container to die.
func (s *Service) awaitEnd(ctx context.Context, c *container, timeout <-chan time.Time) (ended bool, err error) {
	recheck := time.NewTicker(recheckEvery)
	defer recheck.Stop()
	for failed := 0; ; {
		select {
		case <-c.ended:
			return true, nil
		case <-timeout:
			return false, nil
		case <-recheck.C:
			// A signal needs no daemon, so this is the only place where a stop hears that the daemon is out of order.
			if err := c.inspectErr.Load(); err == nil || timeout != nil {
				failed = 0
			} else if failed++; failed == failedRechecks {
				return false, fmt.Errorf("container %s was killed, but its exit cannot be confirmed: %w", c.View().GetId(), *err)
			}
			s.containers.CheckSoon(c)
		case <-ctx.Done():
			return false, fmt.Errorf("container %s has not exited yet: %w", c.View().GetId(), ctx.Err())
		}
	}
}
