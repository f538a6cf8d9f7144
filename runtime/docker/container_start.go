package docker

import (
	"context"
	"errors"
	"syscall"

	"github.com/docker/docker/api/types/container"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/internal/host/containerdapi"
	"github.com/criserver/criserver/internal/host/shim"
)

// mostDepartures is how often one start may lose its shim.
const mostDepartures = 15

// StartTask implements backend.Tasks. It calls created when Docker's containerd tells of the process.
func (b *Backend) StartTask(ctx context.Context, ref backend.Ref, created func(pid int)) (backend.State, error) {
	d, err := b.daemon()
	if err != nil {
		return backend.State{}, err
	}
	cached := b.containers.get(ref.ID)
	cached.setDir(ref.Dir)
	cached.onCreated.Store(&created)
	defer cached.onCreated.Store(nil)
	cached.ownStart.Store(true)
	if err := d.start(ctx, ref, cached); err != nil {
		cached.ownStart.Store(false)
		if ctx.Err() == nil && !errors.Is(err, errclass.Unavailable) {
			loadInfo(ref).onHost(ref.ID).KillProcesses(ctx)
			d.distrustShortSeccomp(ref)
		}
		return backend.State{}, explainStart(err, ref.ID)
	}

	state, err := b.state(ctx, d, ref)
	if err != nil || state.Phase != backend.Running {
		return state, err
	}
	if err := cached.applyCgroupSettings(ref, state.PID); err != nil && host.InContainer(state.PID, ref.ID) {
		// It must not run on without its limits.
		return backend.State{}, errors.Join(err, b.Signal(context.WithoutCancel(ctx), ref, syscall.SIGKILL))
	}
	return state, nil
}

// start tries again while the task's create fails to reach the pod's shim, since nothing has run by then.
// AbortStart ends the waits between tries.
func (d *daemon) start(ctx context.Context, ref backend.Ref, cached *cachedContainer) (err error) {
	info, departures := loadInfo(ref), 0
	cached.createRetry.Until(ctx, func(context.Context) (done bool) {
		defer d.guardShim(ctx, info)()
		err = tell(d, "container_start", func() error { return d.api.ContainerStart(ctx, ref.ID, container.StartOptions{}) })
		if metDepartingShim(err) && departures < mostDepartures {
			departures++
			info.onHost(ref.ID).AbortStart(ctx)
			return false
		}
		return !shim.MetGuard(err)
	})
	return err
}

// metDepartingShim recognises a create in a shim that the pause container does not keep alive: a second
// one, which took the pod's socket while that was not guarded, and left with its last task.
func metDepartingShim(err error) bool {
	return errclass.Mentions(err, "failed to create shim task", "failed to start shim") && containerdapi.MetDepartingShim(err)
}

func explainStart(err error, id string) error {
	switch {
	case missingBesides(err, id):
		// What is missing is a container whose namespace this one joins.
		return errclass.WrongState.Wrap(err)
	case errclass.Mentions(err, "create failed: unshare: Invalid argument"):
		// The feature is read in moby's daemon/daemon_unix.go.
		return errclass.Unsupported.Errorf(`namespace_options.pid: crun cannot join a PID namespace while Docker gives each container a time namespace; set "features": {"time-namespaces": false} in daemon.json: %w`, err)
	}
	return err
}
