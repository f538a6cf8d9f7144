package docker

import (
	"time"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/note"
)

const (
	exitNote note.File[witnessedExit] = "docker-exit.json"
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

// withWitnessedExit corrects an exit that Docker may have lost.
func withWitnessedExit(state backend.State, ref backend.Ref) backend.State {
	if state.Phase != backend.Exited || state.ExitCode != 0 && state.ExitCode != exitLost {
		return state
	}
	exit := exitNote.Load(ref.Dir)
	// An older one is from before a `docker restart`.
	if exit == nil || exit.At.Before(state.StartedAt.Add(-startLag)) {
		return state
	}
	state.ExitCode, state.FinishedAt = exit.Code, exit.At
	if exit.At.Before(state.StartedAt) {
		state.StartedAt = exit.At
	}
	return state
}
