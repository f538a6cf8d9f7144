package containerd

import (
	"context"
	"slices"
	"strings"
	"time"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/v2/core/mount"
	"google.golang.org/grpc/codes"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/cgroup"
	"github.com/criserver/criserver/internal/errclass"
)

// A launch is what we note between creating a task and starting it. It is stored state.
type launch struct {
	PID       int       `json:"pid"`
	StartedAt time.Time `json:"startedAt"`
	LayerDir  string    `json:"layerDir,omitempty"`
	Terminal  bool      `json:"terminal,omitempty"`
	Shim      shim      `json:"shim,omitzero"`
	OOM       oomWatch  `json:"oom,omitzero"`
}

// StartPause implements backend.Backend. The pod's namespaces exist already, so nobody waits for its process.
func (b *Backend) StartPause(ctx context.Context, ref backend.Ref, _ func(pid int)) (backend.State, error) {
	return b.Start(ctx, ref)
}

// Start implements backend.Backend.
func (b *Backend) Start(ctx context.Context, ref backend.Ref) (backend.State, error) {
	daemon, c, p, err := b.open(ctx, ref)
	if err != nil {
		return backend.State{}, err
	}
	if p.joinID != "" && !p.sandboxed {
		// The spec names the namespace by a PID, which by now may be any process's.
		if _, err := cgroup.OfProcess(p.joinPID, p.joinID); err != nil {
			return backend.State{}, errclass.WrongState.Errorf("container %s, whose PID namespace is to be joined, has ended", p.joinID)
		}
	}
	rootfs := c.snapshot().rootfs
	if rootfs == nil {
		if rootfs, err = daemon.SnapshotService(p.snapshotter).Mounts(ctx, c.id); err != nil {
			return backend.State{}, failure("find the container's writable layer", err)
		}
	}
	if p.process.Terminal {
		if err := c.copyTerminal(b.life); err != nil {
			return backend.State{}, err
		}
	}
	pid, err := b.createTask(ctx, daemon, c, p, rootfs)
	if daemonCode(err) == codes.AlreadyExists {
		// An earlier run got this far. A task that it never started is as good as a new one.
		state, inspectErr := b.Inspect(ctx, ref)
		if inspectErr != nil || state.Phase != backend.Created {
			return state, inspectErr
		}
		var existing *tasksapi.GetResponse
		existing, err = daemon.tasks.Get(ctx, &tasksapi.GetRequest{ContainerID: c.id})
		pid = int(existing.GetProcess().GetPid())
	}
	if err != nil {
		return backend.State{}, failure("create the container's task", err)
	}

	// The process waits for the start, so nothing noted here can be too late.
	started := &launch{PID: pid, LayerDir: layerDir(rootfs), Terminal: p.process.Terminal}
	var alarm *oomAlarm
	if !p.sandboxed {
		started.Shim = findShim(pid, c)
		started.OOM, alarm = watchOOM(p.cgroupsPath)
	}
	started.StartedAt = time.Now()
	// On a full disk the container still starts; only recovery would know less.
	_ = launchNote.Save(c.dir, *started)
	c.learn(func(k *knowledge) {
		k.oomAlarm.close()
		k.launch, k.oomAlarm, k.rootfs = started, alarm, nil
	})
	if _, err := daemon.tasks.Start(ctx, &tasksapi.StartRequest{ContainerID: c.id}); err != nil {
		if code := daemonCode(err); code == codes.Unavailable || ctx.Err() != nil {
			// It may be running, and end before the daemon is back.
			b.await(c)
		}
		return backend.State{}, failure("start the container's task", err)
	}
	b.await(c)
	return started.state(backend.Running), nil
}

func (l *launch) state(phase backend.Phase) backend.State {
	if l == nil {
		return backend.State{Phase: phase}
	}
	state := backend.State{Phase: phase, StartedAt: l.StartedAt, LayerDir: l.LayerDir}
	if phase == backend.Running {
		state.PID = l.PID
	}
	return state
}

func (b *Backend) createTask(ctx context.Context, daemon *connection, c *container, p *plan, rootfs []mount.Mount) (int, error) {
	request := &tasksapi.CreateTaskRequest{ContainerID: c.id, Terminal: p.process.Terminal}
	if p.stdin {
		request.Stdin = c.path(stdinFIFO)
	}
	switch {
	case p.pause:
	case p.process.Terminal:
		request.Stdout = c.path(terminalFIFO)
	default:
		request.Stdout, request.Stderr = c.path(stdoutSpool), c.path(stderrSpool)
	}
	defer b.shims.enter(ctx, p.podID, exclusive)()
	for pause := 10 * time.Millisecond; ; pause *= 2 {
		request.Rootfs = mount.ToProto(withMountLabel(withoutSync(rootfs), p.mountLabel))
		reply, err := daemon.tasks.Create(ctx, request)
		switch {
		case err == nil || pause > 5*time.Second:
			return int(reply.GetPid()), err
		case metRuntimeState(err, c.id):
			b.clearRuntimeState(ctx, c, p)
		case !metDepartingTask(err, c.id) && !c.lostBundle(err):
			return 0, err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
}

// metDepartingTask recognises a create that met the pod's shim as it was leaving with its last task,
// or the bundle of an interrupted create that the daemon is still undoing.
func metDepartingTask(err error, id string) bool {
	says := func(text string) bool { return strings.Contains(err.Error(), text) }
	return shimHungUp(err) || says(id+": file exists") ||
		says("dial unix") && daemonCode(err) != codes.Unavailable
}

// metRuntimeState recognises the refusal of an ID by a new runc, an old runc or crun.
func metRuntimeState(err error, id string) bool {
	return slices.ContainsFunc([]string{"container with given ID already exists", "container with id exists", "`" + id + "` already exists"},
		func(refusal string) bool { return strings.Contains(err.Error(), refusal) })
}

// lostBundle recognises a create whose bundle the daemon removed, in its late undoing of an earlier
// one. A user's mistake can read the same, so it counts only after an interrupted start.
func (c *container) lostBundle(err error) bool {
	return c.interrupted.Load() && strings.Contains(err.Error(), "no such file or directory")
}
