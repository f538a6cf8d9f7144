package docker

import (
	"context"
	"errors"
	"time"

	"github.com/docker/docker/api/types/container"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/dockerinspect"
	"github.com/criserver/criserver/internal/errclass"
)

// Inspect implements backend.Tasks.
func (b *Backend) Inspect(ctx context.Context, ref backend.Ref) (backend.State, error) {
	d, err := b.daemon()
	if err != nil {
		return backend.State{}, err
	}
	state, err := b.state(ctx, d, ref)
	if err == nil && state.Phase == backend.Created && b.hasRun(ref) {
		state, err = b.endForgottenStart(ctx, d, ref)
	}
	if state.Phase == backend.Exited {
		loadInfo(ref).onHost(ref.ID).KillProcesses(ctx)
	}
	if cached := b.containers.peek(ref.ID); cached != nil && state.Phase == backend.Running {
		if err := cached.applyCgroupSettings(ref, state.PID); err != nil {
			logrus.WithError(err).WithField("container", ref.ID).Warn("A running container lacks some of its limits")
		}
	}
	return state, err
}

func (b *Backend) state(ctx context.Context, d *daemon, ref backend.Ref) (backend.State, error) {
	// Get the entry before the request. Getting it afterwards could bring it back after a removal, and leak it.
	cached := b.containers.get(ref.ID)
	cached.setDir(ref.Dir)
	// A slow inspect may mean that dockerd is waiting for orphans, after an exit whose event we missed.
	slow := time.AfterFunc(slowInspect, func() { killOrphans(ctx, d.containerd, ref) })
	inspected, state, err := d.correctedState(ctx, ref)
	slow.Stop()
	if err != nil {
		if errors.Is(err, errclass.NotFound) {
			b.containers.forget(ref.ID)
		}
		return backend.State{}, err
	}
	if inspected.Config.Labels[labelType] == typePause && hasFailed(state) && state.StartedAt.After(b.started) {
		d.distrustShortSeccomp(ref)
	}
	cached.imageID.Store(&inspected.Image)
	cached.runtime.Store(new(inspected.HostConfig.Runtime))
	cached.hostPID.Store(0)
	state.Sandboxed = !d.runsOnHost(inspected.HostConfig.Runtime)
	if state.Phase == backend.Running && !state.Sandboxed {
		cached.hostPID.Store(int64(state.PID))
	}
	if dir := cached.layerDir.Load(); dir != nil {
		state.LayerDir = *dir
	} else if inspected.Config.Labels[labelType] != typePause {
		if dir := d.layerDir(ctx, inspected); dir != "" {
			state.LayerDir = dir
			cached.layerDir.Store(&dir)
		}
	}
	return state, nil
}

func (d *daemon) inspect(ctx context.Context, id string) (*container.InspectResponse, error) {
	inspected, err := ask(d, "container_inspect", func() (container.InspectResponse, error) { return d.api.ContainerInspect(ctx, id) })
	if err != nil {
		return nil, err
	}
	if err := dockerinspect.CheckComplete(&inspected, id); err != nil {
		return nil, err
	}
	return &inspected, nil
}

func translateState(s *container.State) backend.State {
	state := backend.State{StartedAt: dockerinspect.Time(s.StartedAt), Message: s.Error}
	switch {
	case s.Running:
		state.Phase, state.PID = backend.Running, s.Pid
	case !state.StartedAt.IsZero() || s.Dead:
		state.Phase, state.FinishedAt = backend.Exited, dockerinspect.Time(s.FinishedAt)
		state.ExitCode, state.OOMKilled = int32(s.ExitCode), s.OOMKilled
		if !state.FinishedAt.IsZero() && state.FinishedAt.Before(state.StartedAt) {
			// Older releases record the start late, when a quick process has already ended
			// (https://github.com/moby/moby/issues/45445).
			state.StartedAt = state.FinishedAt
		}
	}
	return state
}
