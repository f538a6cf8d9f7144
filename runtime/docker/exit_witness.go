package docker

import (
	"context"
	"time"

	"github.com/containerd/containerd/api/types/task"
	"github.com/docker/docker/api/types/container"
	"github.com/sirupsen/logrus"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/internal/state"
)

const (
	exitNote state.JSONFile[witnessedExit] = "docker-exit.json"
	// exitLost is what Docker reports for an exit that it has lost. Docker 20.10 reports 0.
	exitLost = 255
	// startLag is how much later than the process's own start Docker 20.10 may note it.
	startLag = 5 * time.Second
)

// witnessedExit is an exit as Docker's containerd told it. dockerd deletes a task before it saves
// the exit, and loses that if it is killed in between. It is stored state.
type witnessedExit struct {
	Code int32     `json:"code"`
	At   time.Time `json:"at"`
}

// witnessInto says where the container's exit is to be saved.
func (r *remembered) witnessInto(dir string) {
	r.witnessing.Lock()
	defer r.witnessing.Unlock()
	r.dir = dir
}

// witness saves the exit, and returns the container's directory if that is known.
func (r *remembered) witness(exit witnessedExit) (dir string) {
	r.witnessing.Lock()
	defer r.witnessing.Unlock()
	if r.dir == "" {
		return ""
	}
	if err := exitNote.Save(r.dir, exit); err != nil {
		logrus.WithError(err).Debug("Only Docker will remember this exit")
	}
	return r.dir
}

// trueState is the state that Docker reports, with the exit corrected where Docker has lost it or made it up.
func (d *daemon) trueState(ctx context.Context, ref backend.Ref) (*container.InspectResponse, backend.State, error) {
	inspected, err := d.inspect(ctx, ref.ID)
	if err != nil {
		return nil, backend.State{}, err
	}
	state := translateState(inspected.State)
	if !mayBeWrong(state) {
		return inspected, state, nil
	}
	exit := exitNote.Load(ref.Dir)
	if !exit.ends(state) && d.underlay != nil {
		exit = d.underlay.awaitExit(ctx, ref.ID)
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

// ends is false for no exit, and for one from before a `docker restart`.
func (e *witnessedExit) ends(state backend.State) bool {
	return e != nil && !e.At.Before(state.StartedAt.Add(-startLag))
}

func (e *witnessedExit) correct(state backend.State) backend.State {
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
func (u *underlay) awaitExit(ctx context.Context, id string) *witnessedExit {
	for ctx.Err() == nil {
		process, err := u.process(ctx, id, "")
		if process.GetStatus() == task.Status_STOPPED {
			return &witnessedExit{Code: int32(process.GetExitStatus()), At: process.GetExitedAt().AsTime()}
		}
		heldBack := process.GetStatus() == task.Status_RUNNING && !host.Alive(int(process.GetPid()), id)
		slowShim := status.Code(err) == codes.DeadlineExceeded
		if !heldBack && !slowShim {
			return nil
		}
		select {
		case <-ctx.Done():
		case <-time.After(underlayRetry):
		}
	}
	return nil
}
