package docker

import (
	"context"
	"os"
	"syscall"
	"time"

	"github.com/containerd/containerd/api/types/task"
	"github.com/docker/docker/api/types/container"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// slowInspect is how long Docker may hold a container's lock before we look for orphans.
const slowInspect = time.Second

// killOrphans kills what has outlived the main process in a shared PID namespace. api may be nil.
//
// The shim fails to if that process ends before its start is answered (preStart in containerd's
// cmd/containerd-shim-runc-v2/task/service.go). dockerd then waits for the orphans to close the output,
// and holds the container's lock meanwhile (handleContainerExit in moby's daemon/monitor.go).
func killOrphans(ctx context.Context, api *containerdapi.Client, ref backend.Ref) {
	if api == nil {
		return
	}
	loadInfo(ref).onHost(ref.ID).KillProcessesIf(ctx, func() bool {
		// A task that containerd does not have is no proof of an exit: it may be creating it.
		process, _ := api.Process(ctx, ref.ID, "")
		return process.GetStatus() == task.Status_STOPPED
	})
}

// AbortStart implements backend.Tasks. It kills the OCI runtime, since Docker has no way to cancel a
// start and holds the container's lock throughout one (containerStart in moby's daemon/start.go).
func (b *Backend) AbortStart(ctx context.Context, ref backend.Ref) {
	ids, _ := b.daemonIDs(ctx, ref) // The core calls again.
	for _, id := range ids {
		if cached := b.containers.peek(id); cached != nil {
			cached.createRetry.Stop()
		}
		loadInfo(ref).onHost(id).AbortStart(ctx)
	}
}

// killBeforeRemoval kills the main process if it is known, which is quicker than Docker's way. It then
// waits for Docker to handle the exit, because a forced removal that overtakes that can fail.
func (d *daemon) killBeforeRemoval(ctx context.Context, cached *cachedContainer, id string) error {
	if cached == nil || !host.Signal(ctx, int(cached.hostPID.Load()), id, syscall.SIGKILL) {
		return nil
	}
	return errclass.NotFound.Ignore(tell(d, "container_wait", func() error { return d.wait(ctx, id, container.WaitConditionNotRunning) }))
}

// hasRun looks for traces of a start that do not depend on Docker's memory.
func (b *Backend) hasRun(ref backend.Ref) bool {
	if spool, err := os.Stat(b.Spool(ref).JSONFile); err == nil && spool.Size() > 0 {
		return true
	}
	return exitFile.Load(ref.Dir) != nil || len(loadInfo(ref).onHost(ref.ID).Processes()) > 0
}

// endForgottenStart ends a container that has run, and that Docker says was never started. dockerd starts
// the process before it saves that it has (containerStart in moby's daemon/start.go), and forgets it if
// it is killed in between. The command must not run a second time, and nothing reads its output.
func (b *Backend) endForgottenStart(ctx context.Context, d *daemon, ref backend.Ref) (backend.State, error) {
	// The traces may be of a start that began after Docker's answer. Such a start holds the container's
	// lock, so a second inspect waits for it.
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
