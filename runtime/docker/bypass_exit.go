package docker

import (
	"context"
	"syscall"
	"time"

	"github.com/containerd/containerd/api/types/task"
	"github.com/docker/docker/api/types/container"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/internal/state"
)

const (
	exitFile state.JSONFile[taskExit] = "docker-exit.json"
	// exitLost is what Docker reports for an exit that it has lost. Older releases, such as 20.10, report 0
	// (https://github.com/moby/moby/pull/45800).
	exitLost = 255
	// startLag is how much later than the process's own start an older Docker may record it
	// (https://github.com/moby/moby/issues/45445).
	startLag = 5 * time.Second
	// exitMissedAfter spares a request about an exit that Docker is just handling.
	exitMissedAfter = 2 * time.Second
	// missedExitLimit is longer than Docker takes to answer a kill, and shorter than the time between two lists.
	missedExitLimit = 20 * time.Second
)

// A taskExit is an exit as Docker's containerd reported it. It is stored state. dockerd deletes a task
// before it saves the exit (handleContainerExit in moby's daemon/monitor.go), so it loses the exit code
// if it is killed in between.
type taskExit struct {
	Code int32     `json:"code"`
	At   time.Time `json:"at"`
}

// saveExit saves an exit event, and returns the container's directory if that is cached.
func (c *cachedContainer) saveExit(exit taskExit) (dir string) {
	c.dirMu.Lock()
	defer c.dirMu.Unlock()
	if c.dir == "" {
		return ""
	}
	if err := exitFile.Save(c.dir, exit); err != nil {
		logrus.WithError(err).Debug("Only Docker will remember this exit")
	}
	return c.dir
}

// correctedState is the state that Docker reports, with the exit corrected where Docker has lost it or made it up.
func (d *daemon) correctedState(ctx context.Context, ref backend.Ref) (*container.InspectResponse, backend.State, error) {
	inspected, err := d.inspect(ctx, ref.ID)
	if err != nil {
		return nil, backend.State{}, err
	}
	state := translateState(inspected.State)
	if !mayBeWrong(state) {
		return inspected, state, nil
	}
	exit := exitFile.Load(ref.Dir)
	if !exit.ends(state) && d.containerd != nil {
		exit = d.awaitExit(ctx, ref.ID)
		// Meanwhile Docker may have taken the real exit and deleted the task, or restarted the container.
		if inspected, err = d.inspect(ctx, ref.ID); err != nil {
			return nil, backend.State{}, err
		}
		state = translateState(inspected.State)
	}
	if mayBeWrong(state) && exit.ends(state) {
		state = exit.correct(state)
	}
	return inspected, state, nil
}

func mayBeWrong(state backend.State) bool {
	return state.Phase == backend.Exited && (state.ExitCode == 0 || state.ExitCode == exitLost)
}

// ends reports whether this is the exit of the run that state describes, and not one from before a `docker restart`.
func (e *taskExit) ends(state backend.State) bool {
	return e != nil && !e.At.Before(state.StartedAt.Add(-startLag))
}

func (e *taskExit) correct(state backend.State) backend.State {
	state.ExitCode, state.FinishedAt = e.Code, e.At
	if e.At.Before(state.StartedAt) {
		state.StartedAt = e.At
	}
	return state
}

// awaitExit returns the exit of a task that Docker has not deleted, or nil.
//
// A shim holds an exit back while the container's execs last (handleInitExit in containerd's
// cmd/containerd-shim-runc-v2/task/service.go). If Docker is asked to kill the container meanwhile, it finds
// no process, and 10 s later makes up an exit with code 0 (killWithSignal in moby's daemon/kill.go).
func (d *daemon) awaitExit(ctx context.Context, id string) *taskExit {
	var process *task.Process
	_ = containerdPace.Until(ctx, func() bool {
		process, _ = d.containerd.Process(ctx, id, "")
		heldBack := process.GetStatus() == task.Status_RUNNING && !host.Alive(int(process.GetPid()), id)
		return !heldBack
	})
	if process.GetStatus() != task.Status_STOPPED {
		return nil
	}
	return &taskExit{Code: int32(process.GetExitStatus()), At: process.GetExitedAt().AsTime()}
}

// lookForMissedExit is for a container that Docker lists as running, and does not wait.
//
// After containerd's restart dockerd takes a moment to subscribe again, and never learns of an exit in between
// (processEventStream in moby's daemon/internal/libcontainerd/remote/client.go). A request to kill the
// container makes it find out.
func (b *Backend) lookForMissedExit(ctx context.Context, id string) {
	d, err := b.daemon()
	cached := b.containers.peek(id)
	if err != nil || d.containerd == nil || cached == nil || host.Alive(int(cached.hostPID.Load()), id) {
		return
	}
	go func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), missedExitLimit)
		defer cancel()
		process, _ := d.containerd.Process(ctx, id, "") // The next list looks again.
		exit := taskExit{Code: int32(process.GetExitStatus()), At: process.GetExitedAt().AsTime()}
		if process.GetStatus() != task.Status_STOPPED || time.Since(exit.At) < exitMissedAfter {
			return
		}
		cached.saveExit(exit)
		if err := b.Signal(ctx, backend.Ref{ID: id}, syscall.SIGKILL); err != nil {
			logrus.WithError(err).WithField("container", id).Warn("Docker still takes an exited container for running")
		}
	}()
}
