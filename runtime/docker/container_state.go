package docker

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/docker/docker/api/types/container"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host"
)

// StartTask starts a created container. It calls created when Docker's containerd tells of the process.
func (b *Backend) StartTask(ctx context.Context, ref backend.Ref, created func(pid int)) (backend.State, error) {
	d, err := b.daemon()
	if err != nil {
		return backend.State{}, err
	}
	known := b.containers.get(ref.ID)
	known.witnessInto(ref.Dir)
	known.made.Store(&created)
	defer known.made.Store(nil)
	known.ownStart.Store(true)
	err = tell(d, "container_start", func() error { return d.api.ContainerStart(ctx, ref.ID, container.StartOptions{}) })
	if err != nil {
		known.ownStart.Store(false)
		if ctx.Err() == nil && !errors.Is(err, errclass.Unavailable) {
			loadRecord(ref).killStrays(ctx, ref.ID)
		}
		return backend.State{}, explainStart(err, ref.ID)
	}

	state, err := b.state(ctx, d, ref)
	if err != nil || state.Phase != backend.Running {
		return state, err
	}
	if err := known.limitOnce(ref, state.PID); err != nil && host.InContainer(state.PID, ref.ID) {
		// It must not run on without its limits.
		return backend.State{}, errors.Join(err, b.Signal(context.WithoutCancel(ctx), ref, syscall.SIGKILL))
	}
	return state, nil
}

// AbortStart kills the OCI runtime, since Docker has no way to cancel a start and holds the
// container's lock throughout one (containerStart in moby's daemon/start.go).
func (b *Backend) AbortStart(ctx context.Context, ref backend.Ref) {
	ids, _ := b.daemonIDs(ctx, ref) // The core calls again.
	for _, id := range ids {
		if err := host.KillRuntime(id); err != nil {
			logrus.WithError(err).WithField("container", id).Warn("The OCI runtime was not killed")
		}
		loadRecord(ref).killStrays(ctx, id)
	}
}

func explainStart(err error, id string) error {
	switch {
	case errors.Is(err, errclass.NotFound) && !says(err, "No such container: "+id):
		// It is something that the container joins that is missing.
		return errclass.WrongState.Wrap(err)
	case says(err, "create failed: unshare: Invalid argument"):
		return errclass.Unsupported.Errorf(`namespace_options.pid: crun cannot join a PID namespace while Docker gives each container a time namespace; set "features": {"time-namespaces": false} in daemon.json: %w`, err)
	}
	return err
}

// Inspect returns the container's true state.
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
		loadRecord(ref).killStrays(ctx, ref.ID)
	}
	if known := b.containers.peek(ref.ID); known != nil && state.Phase == backend.Running {
		if err := known.limitOnce(ref, state.PID); err != nil {
			logrus.WithError(err).WithField("container", ref.ID).Warn("A running container lacks some of its limits")
		}
	}
	return state, err
}

func (b *Backend) state(ctx context.Context, d *daemon, ref backend.Ref) (backend.State, error) {
	// Taken before the request, so that a removal meanwhile forgets it for good.
	known := b.containers.get(ref.ID)
	known.witnessInto(ref.Dir)
	// For an exit that we did not hear of.
	look := time.AfterFunc(slowInspect, func() { d.underlay.killSurvivors(ctx, ref) })
	inspected, state, err := d.trueState(ctx, ref)
	look.Stop()
	if err != nil {
		if errors.Is(err, errclass.NotFound) {
			b.containers.forget(ref.ID)
		}
		return backend.State{}, err
	}
	known.imageID.Store(&inspected.Image)
	known.hostPID.Store(0)
	state.Sandboxed = !d.onHost(inspected.HostConfig.Runtime)
	if state.Phase == backend.Running && !state.Sandboxed {
		known.hostPID.Store(int64(state.PID))
	}
	if dir := known.layerDir.Load(); dir != nil {
		state.LayerDir = *dir
	} else if inspected.Config.Labels[labelType] != typePause {
		if dir := d.layerDir(ctx, inspected); dir != "" {
			state.LayerDir = dir
			known.layerDir.Store(&dir)
		}
	}
	return state, nil
}

func (d *daemon) inspect(ctx context.Context, id string) (*container.InspectResponse, error) {
	inspected, err := ask(d, "container_inspect", func() (container.InspectResponse, error) { return d.api.ContainerInspect(ctx, id) })
	if err != nil {
		return nil, err
	}
	if inspected.ContainerJSONBase == nil || inspected.State == nil || inspected.HostConfig == nil || inspected.Config == nil {
		return nil, fmt.Errorf("the daemon's description of container %s is incomplete", id)
	}
	return &inspected, nil
}

func translateState(s *container.State) backend.State {
	state := backend.State{StartedAt: parseTime(s.StartedAt), Message: s.Error}
	switch {
	case s.Running:
		state.Phase, state.PID = backend.Running, s.Pid
	case !state.StartedAt.IsZero() || s.Dead:
		state.Phase, state.FinishedAt = backend.Exited, parseTime(s.FinishedAt)
		state.ExitCode, state.OOMKilled = int32(s.ExitCode), s.OOMKilled
		if !state.FinishedAt.IsZero() && state.FinishedAt.Before(state.StartedAt) {
			// Docker 20.10 notes the start late, when a quick process has already ended.
			state.StartedAt = state.FinishedAt
		}
	}
	return state
}

// parseTime returns the zero time for Docker's "never", which is in the year 1.
func parseTime(text string) time.Time {
	parsed, err := time.Parse(time.RFC3339Nano, text)
	if err != nil || parsed.Unix() <= 0 {
		return time.Time{}
	}
	return parsed
}

// Describe returns what docker inspect shows.
func (b *Backend) Describe(ctx context.Context, ref backend.Ref) ([]byte, error) {
	d, err := b.daemon()
	if err != nil {
		return nil, err
	}
	return ask(d, "container_inspect", func() ([]byte, error) {
		_, raw, err := d.api.ContainerInspectWithRaw(ctx, ref.ID, false)
		return raw, err
	})
}
