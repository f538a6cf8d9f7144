package runtime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/proto/statev1"
)

const cursorFile = "log-cursor"

var errInterrupted = errclass.WrongState.Errorf("the container was stopped before its start had finished")

// StartContainer starts a created container.
func (s *Service) StartContainer(ctx context.Context, request *runtimeapi.StartContainerRequest) (*runtimeapi.StartContainerResponse, error) {
	c, err := s.findContainer(request.GetContainerId())
	if err != nil {
		return nil, err
	}
	return &runtimeapi.StartContainerResponse{}, s.link.Guard(ctx, func(ctx context.Context) error {
		return s.inReadyPod(ctx, c, func() error {
			return s.detach(ctx, func(ctx context.Context) error { return s.start(ctx, c) })
		})
	})
}

func (s *Service) start(ctx context.Context, c *container) error {
	ctx, done := c.interruptible(ctx)
	defer done()
	if c.view.Load().GetPhase() == statev1.Container_STARTING {
		// An earlier start was cut short, and a slow daemon has yet to say what became of it.
		if err := s.check(ctx, c); err != nil {
			return err
		}
	}
	v := c.view.Load()
	if c.gone.Load() {
		return errclass.NotFound.Errorf("container %q not found", v.GetId())
	}
	if v.GetPhase() != statev1.Container_CREATED || v.GetRemoving() {
		return errclass.WrongState.Errorf("container %s is %s, and only a created container can be started", v.GetId(), v.GetPhase())
	}
	s.containerNames.Used(containerName(v.GetPodId(), v.GetMetadata()), v.GetId())
	if err := s.follow(c); err != nil {
		return err
	}
	c.interrupted.Store(false)
	c.killedAt.Store(nil)
	group, err := s.backend.Cgroup(ctx, s.ref(c))
	if errclass.NotFound.Ignore(err) != nil {
		return err
	}
	killsBefore := host.OOMKillsBefore(group)
	if err := s.intend(c, func(r *statev1.Container) { r.Phase, r.OomKillsBefore = statev1.Container_STARTING, killsBefore }); err != nil {
		return err
	}
	host.PrepareCgroup(group)
	c.endOOMWatch(false)
	watch := host.WatchOOM(group, killsBefore)
	c.oom = watch

	began := time.Now()
	var started backend.State
	err = s.plugins.Starting(ctx, c.pod.view.Load().Pod, v.Container)
	if err == nil {
		started, err = s.backend.StartTask(ctx, s.ref(c), func(int) { watch.Arm() })
	}
	switch {
	case err == nil:
		started.StartedAt = cmp.Or(started.StartedAt, began)
		s.apply(ctx, c, started)
		return nil
	case ctx.Err() != nil || errors.Is(err, errclass.Unavailable):
		// The process may be running. The record stays STARTING until the daemon can say.
		s.checkSoon(c)
	case c.interrupted.Load():
		s.recordExit(ctx, c, startFailure(errInterrupted.Error()))
	default:
		s.recordExit(ctx, c, startFailure(err.Error()))
	}
	if c.interrupted.Load() {
		err = errInterrupted
	}
	return fmt.Errorf("start container %s: %w", v.GetId(), err)
}

// follow starts or resumes copying the container's output to its log. The caller holds its lock.
func (s *Service) follow(c *container) error {
	if c.follower.Load() != nil {
		return nil
	}
	v, ref := c.view.Load(), s.ref(c)
	follower, err := s.options.Logs.Follow(s.backend.Spool(ref), v.GetLogDirectory(), v.GetLogPath(), filepath.Join(ref.Dir, cursorFile))
	if err != nil {
		return fmt.Errorf("open the log of container %s: %w", v.GetId(), err)
	}
	c.follower.Store(follower)
	return nil
}

// resumeLog is follow for a container that runs whether or not its log can be opened. The spool keeps
// the output until a later check succeeds.
func (s *Service) resumeLog(c *container) {
	if err := s.follow(c); err != nil {
		c.log().WithError(err).Warn("Cannot resume the log yet")
	}
}

// ReopenContainerLog makes a new log file at the container's log path. It does not need the daemon.
func (s *Service) ReopenContainerLog(_ context.Context, request *runtimeapi.ReopenContainerLogRequest) (*runtimeapi.ReopenContainerLogResponse, error) {
	c, err := s.registry.findContainer(request.GetContainerId())
	if err != nil {
		return nil, err
	}
	v, follower := c.view.Load(), c.follower.Load()
	if !v.running() {
		return nil, notRunning(v)
	}
	if follower == nil {
		s.checkSoon(c)
		return nil, errclass.Unavailable.Errorf("the log of container %s is not open yet", v.GetId())
	}
	return &runtimeapi.ReopenContainerLogResponse{}, follower.Reopen()
}
