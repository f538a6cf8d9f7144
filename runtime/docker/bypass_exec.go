package docker

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"

	"github.com/containerd/containerd/api/types/task"
	"github.com/docker/docker/api/types/container"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// killLimit bounds a kill, or those of a frozen container's probes would pile up. The core calls EndExec for such a command later.
const killLimit = time.Minute

// kill kills the command and its children through the kernel, because Docker has no request for that
// (https://github.com/moby/moby/issues/43208). If the command had exited by itself, it returns how.
func (e execution) kill(ctx context.Context) *container.ExecInspect {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), killLimit)
	defer cancel()
	// Docker answers our start request before it starts the process.
	state, err := e.inspectUntil(ctx, hasStarted)
	if err == nil && state.Running && errors.Is(syscall.Kill(state.Pid, 0), syscall.ESRCH) {
		// The process is gone. Docker handles a container's exits one at a time, and has yet to reach this one.
		state, err = e.inspectUntil(ctx, hasEnded)
	}
	if err == nil && !state.Running {
		return &state
	}
	if err == nil {
		err = host.KillTree(state.Pid, e.containerID)
	}
	if errclass.NotFound.Ignore(err) != nil {
		logrus.WithError(err).WithField("container", e.containerID).Warn("An abandoned exec may still be running")
	}
	return nil
}

// EndExec implements backend.Commands. A dockerd that has restarted has forgotten the exec, but its containerd has not.
func (b *Backend) EndExec(ctx context.Context, ref backend.Ref, execID string) error {
	d, err := b.daemon()
	if err != nil {
		return err
	}
	pid, err := execution{d: d, id: execID, containerID: ref.ID}.runningPID(ctx)
	if errors.Is(err, errclass.NotFound) && d.containerd != nil {
		pid, err = d.forgottenExecPID(ctx, ref.ID, execID)
	}
	if err != nil || pid == 0 {
		return err
	}
	return host.KillTree(pid, ref.ID)
}

// forgottenExecPID asks Docker's containerd, and returns 0 for a command that is not running.
func (d *daemon) forgottenExecPID(ctx context.Context, id, execID string) (int, error) {
	switch process, err := d.containerd.Process(ctx, id, execID); {
	case err != nil:
		return 0, containerdapi.IgnoreNotFound(err)
	case process.GetStatus() == task.Status_UNKNOWN:
		return 0, errors.New("the container's shim does not answer")
	case process.GetStatus() == task.Status_STOPPED:
		return 0, nil
	default:
		return int(process.GetPid()), nil
	}
}

// watchExit tells the buffer when the process ends, which Docker would not until all output is read. It
// runs only for a slow reader, so that a quick command costs no further request.
func (s *session) watchExit(ctx context.Context) {
	pid, err := s.pid(ctx)
	if err == nil && pid != 0 {
		var running *host.Process
		if running, err = host.OpenProcess(pid, s.containerID); err == nil {
			defer running.Close()
			running.Wait(ctx)
		}
	}
	if err == nil || errors.Is(err, os.ErrProcessDone) {
		s.buffer.processEnded()
	}
}
