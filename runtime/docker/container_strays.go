package docker

import (
	"context"
	"os"
	"syscall"
	"time"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/cgroup"
)

// exitStartCutShort is the exit code that kubelet users know for a container that could not start.
const exitStartCutShort = 128

// strays are the processes in a container, of which Docker says that it has none. A dockerd that is
// killed during a start forgets them, and they would run on beside kubelet's replacement.
func strays(ref backend.Ref, id string) []int {
	group := loadRecord(ref).cgroupPath(id)
	if group == "" {
		return nil
	}
	pids, _ := cgroup.At(group).Processes() // The cgroup is usually gone.
	return pids
}

func killStrays(ctx context.Context, ref backend.Ref, id string) {
	for _, pid := range strays(ref, id) {
		signalDirectly(ctx, pid, id, syscall.SIGKILL)
	}
}

// hasRun looks for traces of a start that do not depend on Docker's memory.
func (b *Backend) hasRun(ref backend.Ref) bool {
	if spool, err := os.Stat(b.Spool(ref).JSONFile); err == nil && spool.Size() > 0 {
		return true
	}
	_, exited := loadJSON[witnessedExit](ref.Dir, exitFile)
	return exited || len(strays(ref, ref.ID)) > 0
}

// endForgottenStart ends a container that has run, and that Docker said was never started. Its
// command must not run a second time, and nothing carries its output.
func (b *Backend) endForgottenStart(ctx context.Context, d *daemon, ref backend.Ref) (backend.State, error) {
	// A start that began since Docker said so holds the container's lock, which this waits for.
	state, err := b.state(ctx, d, ref)
	if err != nil || state.Phase != backend.Created {
		return state, err
	}
	killStrays(ctx, ref, ref.ID)
	state.Phase, state.ExitCode, state.FinishedAt = backend.Exited, exitStartCutShort, time.Now()
	if state.Message == "" {
		state.Message = "Docker ended while it was starting the container"
	}
	return state, nil
}

// removeUnusedCgroup removes a cgroup that runc never took over from the OOM watch, or never removed.
func removeUnusedCgroup(ref backend.Ref, id string) {
	saved := loadRecord(ref)
	if group := saved.cgroupPath(id); group != "" && !saved.Systemd {
		cgroup.RemoveEmpty(group)
	}
}
