package containerd

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/core/mount"
	"google.golang.org/grpc/codes"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/cgroup"
)

// A launch is what we note between creating a task and starting it. It is stored state.
type launch struct {
	PID       int       `json:"pid"`
	StartedAt time.Time `json:"startedAt"`
	LayerDir  string    `json:"layerDir,omitempty"`
	Terminal  bool      `json:"terminal,omitempty"`
	Shim      taskShim  `json:"shim,omitzero"`
	OOM       oomCount  `json:"oom,omitzero"`
}

// An oomCount is only read. Earlier releases wrote it, and the core's record now holds the figure.
type oomCount struct {
	KillsBefore uint64 `json:"orphans,omitempty"`
}

// StartTask implements backend.Tasks. It calls created while the process still waits for its start.
func (b *Backend) StartTask(ctx context.Context, ref backend.Ref, created func(pid int)) (backend.State, error) {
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
		var existing *task.Process
		existing, err = daemon.process(ctx, c.id, "")
		pid = int(existing.GetPid())
	}
	if err != nil {
		return backend.State{}, failure("create the container's task", err)
	}

	// The process waits for the start, so nothing noted here can be too late.
	started := &launch{PID: pid, LayerDir: layerDir(rootfs), Terminal: p.process.Terminal}
	if !p.sandboxed {
		started.Shim = findShim(pid, c)
	}
	created(pid)
	started.StartedAt = time.Now()
	// On a full disk the container still starts; only recovery would know less.
	_ = launchNote.Save(c.dir, *started)
	c.learn(func(k *knowledge) { k.launch, k.rootfs = started, nil })
	if _, err := daemon.tasks.Start(ctx, &tasksapi.StartRequest{ContainerID: c.id}); err != nil {
		if code := daemonCode(err); code == codes.Unavailable || ctx.Err() != nil {
			// It may be running, and end before the daemon is back.
			b.await(c)
		}
		return backend.State{}, failure("start the container's task", err)
	}
	b.await(c)
	state := started.state(backend.Running)
	state.Sandboxed = p.sandboxed
	return state, nil
}

// AbortStart implements backend.Backend. Cancelling the request would not do: the shim never hears of
// that, and the daemon would clean up while the OCI runtime is still at work.
func (b *Backend) AbortStart(ctx context.Context, ref backend.Ref) {
	id := cmp.Or(ref.ID, ref.Key)
	c := b.known(id)
	if c != nil {
		if stop := c.stopCreating.Load(); stop != nil {
			(*stop)()
		}
	}
	killRuntime(id)
	if c != nil && c.snapshot().plan != nil {
		killStrays(ctx, c, c.snapshot().plan)
	}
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
	waiting, stop := context.WithCancel(ctx)
	defer stop()
	c.stopCreating.Store(&stop)
	for try, pause := 1, 10*time.Millisecond; ; try, pause = try+1, min(2*pause, time.Second) {
		leave, err := b.shims.enterCreate(waiting, p.podID, c.id, func() bool { return b.shimGroup(p.podID).Listening(ctx) })
		if err != nil {
			return 0, errors.New("another container of the pod is still being started or deleted")
		}
		request.Rootfs = mount.ToProto(withMountLabel(withoutSync(rootfs), p.mountLabel))
		reply, err := daemon.tasks.Create(ctx, request)
		leave(err == nil)
		switch {
		case err == nil, ctx.Err() != nil:
			return int(reply.GetPid()), err
		case try < undoTries && metOldBundle(err, c.id):
		case try < createTries && (metRuntimeState(err, c.id) || metDepartingShim(err)):
			b.undoCreate(ctx, c, p)
		case try < createTries && c.lostBundle(err):
		default:
			return 0, err
		}
		select {
		case <-time.After(pause):
		case <-waiting.Done():
			return 0, err
		}
	}
}

const (
	// createTries counts creates that really failed, so a slow node uses up no more than a quick one.
	createTries = 15
	// undoTries lasts longer than kubelet waits for a start. It ends the wait for a bundle that will never go.
	undoTries = 150
)

// metOldBundle recognises the bundle of an interrupted create, which the daemon is still undoing.
func metOldBundle(err error, id string) bool {
	return strings.Contains(err.Error(), id+": file exists")
}

// metDepartingShim recognises a create whose shim left. The gate cannot hold back the shutdown that
// follows another client's deletion, or the failure of a create beside this one.
func metDepartingShim(err error) bool {
	says := func(text string) bool { return strings.Contains(err.Error(), text) }
	return shimHungUp(err) || daemonCode(err) != codes.Unavailable && (says("dial unix") || says("write unix") || says("read unix"))
}

// metRuntimeState recognises how a new runc, an old runc and crun refuse a container that they have begun before.
func metRuntimeState(err error, id string) bool {
	return slices.ContainsFunc([]string{
		"container with given ID already exists", "container's cgroup is not empty", "container with id exists", "`" + id + "` already exists",
	}, func(refusal string) bool { return strings.Contains(err.Error(), refusal) })
}

// lostBundle recognises a create whose bundle the daemon removed, in its late undoing of an earlier
// one. A user's mistake can read the same, so it counts only after an interrupted start.
func (c *container) lostBundle(err error) bool {
	return c.interrupted.Load() && strings.Contains(err.Error(), "no such file or directory")
}
