package runtime

import (
	"context"
	"fmt"
	"path/filepath"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
)

const (
	cursorFile = "log-cursor"
	// drainLimit bounds how long a hung log volume can hide an exit.
	drainLimit = time.Minute
)

// containerLog gives the interface a type that an atomic pointer can hold.
type containerLog struct{ logFollower }

// openLog starts or resumes copying the container's output to its log. The caller holds its lock.
func (s *Service) openLog(c *container) error {
	if c.log.Load() != nil {
		return nil
	}
	v, ref := c.View(), s.ref(c)
	var follower logFollower
	var err error
	if v.GetAdopted() {
		follower, err = linkedLog{}, linkLog(v)
	} else {
		follower, err = s.system.followLog(s.backend.Spool(ref), v.GetLogDirectory(), v.GetLogPath(), filepath.Join(ref.Dir, cursorFile))
	}
	if err != nil {
		return fmt.Errorf("open the log of container %s: %w", v.GetId(), err)
	}
	c.log.Store(&containerLog{follower})
	return nil
}

// resumeLog is openLog for a container that runs whether or not its log can be opened. The spool keeps
// the output until a later check succeeds.
func (s *Service) resumeLog(c *container) {
	if err := s.openLog(c); err != nil {
		c.Log().WithError(err).Warn("Cannot resume the log yet")
	}
}

// drainLog reports whether all of the container's output is in its log.
func (c *container) drainLog(ctx context.Context) bool {
	log := c.log.Load()
	if log == nil {
		return !c.View().live()
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), drainLimit)
	defer cancel()
	if err := log.Finish(ctx); err != nil {
		c.Log().WithError(err).Warn("The log will be finished later")
		return false
	}
	c.log.Store(nil)
	return true
}

func (c *container) closeLog() {
	if log := c.log.Swap(nil); log != nil {
		log.Close()
	}
}

// ReopenContainerLog makes a new log file at the container's log path. It does not need the daemon.
func (s *Service) ReopenContainerLog(_ context.Context, request *runtimeapi.ReopenContainerLogRequest) (*runtimeapi.ReopenContainerLogResponse, error) {
	c, err := s.running(request.GetContainerId())
	if err != nil {
		return nil, err
	}
	log := c.log.Load()
	if log == nil {
		s.containers.CheckSoon(c)
		return nil, errclass.Unavailable.Errorf("the log of container %s is not open yet", c.View().GetId())
	}
	return &runtimeapi.ReopenContainerLogResponse{}, log.Reopen()
}
