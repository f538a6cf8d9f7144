package docker

import (
	"context"
	"os"
	"time"

	"github.com/containerd/containerd/api/types/task"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/internal/host/cgroup"
)

// slowInspect is how long Docker may hold a container's lock before we look for survivors.
const slowInspect = time.Second

// strays are the processes in a container, of which Docker says that it has none. A daemon that is
// killed during a start can forget them, and they would run on beside kubelet's replacement.
func (r record) strays(id string) []int {
	group := r.cgroupPath(id)
	if group == "" {
		return nil
	}
	pids, _ := cgroup.At(group).Processes() // The cgroup is usually gone.
	return pids
}

func (r record) killStrays(ctx context.Context, id string) {
	host.KillListed(ctx, id, func() []int { return r.strays(id) })
}

// killSurvivors kills what has outlived the main process in a shared PID namespace. The shim does not,
// if that process ends before its start is answered (preStart in containerd's
// cmd/containerd-shim-runc-v2/task/service.go). dockerd then waits for the output to close, and holds
// the container's lock meanwhile (handleContainerExit in moby's daemon/monitor.go).
func (u *underlay) killSurvivors(ctx context.Context, ref backend.Ref) {
	if u == nil {
		return
	}
	saved := loadRecord(ref)
	host.KillListed(ctx, ref.ID, func() []int {
		// Listed first, so that none is of a run that begins after the answer.
		pids := saved.strays(ref.ID)
		if len(pids) == 0 || !u.hasStopped(ctx, ref.ID) {
			return nil
		}
		return pids
	})
}

// hasStopped is false for a task that containerd does not have, since it may be creating it.
func (u *underlay) hasStopped(ctx context.Context, id string) bool {
	process, _ := u.process(ctx, id, "")
	return process.GetStatus() == task.Status_STOPPED
}

// hasRun looks for traces of a start that do not depend on Docker's memory.
func (b *Backend) hasRun(ref backend.Ref) bool {
	if spool, err := os.Stat(b.Spool(ref).JSONFile); err == nil && spool.Size() > 0 {
		return true
	}
	return exitNote.Load(ref.Dir) != nil || len(loadRecord(ref).strays(ref.ID)) > 0
}

// endForgottenStart ends a container that has run, and that Docker said was never started. Its
// command must not run a second time, and nothing carries its output.
func (b *Backend) endForgottenStart(ctx context.Context, d *daemon, ref backend.Ref) (backend.State, error) {
	// A start that began since Docker said so holds the container's lock, which this waits for.
	state, err := b.state(ctx, d, ref)
	if err != nil || state.Phase != backend.Created {
		return state, err
	}
	state.Phase, state.ExitCode, state.FinishedAt = backend.Exited, backend.StartErrorCode, time.Now()
	if state.Message == "" {
		state.Message = "Docker ended while it was starting the container"
	}
	return state, nil
}

// removeUnusedCgroup removes a cgroup that runc never took over from the OOM watch, or never removed.
func (r record) removeUnusedCgroup(id string) {
	if group := r.cgroupPath(id); group != "" && !r.Systemd {
		cgroup.RemoveEmpty(group)
	}
}
