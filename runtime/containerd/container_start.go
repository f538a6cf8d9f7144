package containerd

import (
	"context"
	"time"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"
	"google.golang.org/grpc/codes"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// A taskInfo is saved between the create of a task and its start. It is stored state.
type taskInfo struct {
	PID       int       `json:"pid"`
	StartedAt time.Time `json:"startedAt"`
	LayerDir  string    `json:"layerDir,omitempty"`
	Terminal  bool      `json:"terminal,omitempty"`
	// Sandboxed says that the task's streams are as in task_sandboxed.go. Earlier releases gave such a task files.
	Sandboxed bool       `json:"sandboxed,omitempty"`
	Shim      taskShim   `json:"shim,omitzero"`
	OOM       taskCgroup `json:"oom,omitzero"`
}

// A taskCgroup says where the kernel counts a task's OOM kills.
type taskCgroup struct {
	Path string `json:"cgroup"`
	// Earlier releases wrote these two, for a systemd scope on cgroup v2. The core's record now has the count.
	HasKillsBefore bool   `json:"scope,omitempty"`
	KillsBefore    uint64 `json:"orphans,omitempty"`
}

// StartTask implements backend.Tasks. It calls created while the process still waits for its start.
func (b *Backend) StartTask(ctx context.Context, ref backend.Ref, created func(pid int)) (backend.State, error) {
	c, s, err := b.open(ctx, ref)
	if err != nil {
		return backend.State{}, err
	}
	if err := checkJoinedProcess(s); err != nil {
		return backend.State{}, err
	}
	rootfs := c.cached().rootfs
	if rootfs == nil {
		if rootfs, err = b.api.SnapshotService(s.snapshotter).Mounts(ctx, c.id); err != nil {
			return backend.State{}, containerdapi.Failure("find the container's writable layer", err)
		}
	}
	started := &taskInfo{LayerDir: layerDir(rootfs), Terminal: s.process.Terminal, Sandboxed: s.sandboxed && !s.pause}
	if err := c.copyStreams(b.life, started); err != nil {
		return backend.State{}, err
	}
	pid, err := b.createTask(ctx, c, s, rootfs)
	if containerdapi.Code(err) == codes.AlreadyExists {
		// An earlier run of this server created the task. If it never started it, it is as good as a new one.
		state, inspectErr := b.Inspect(ctx, ref)
		if inspectErr != nil || state.Phase != backend.Created {
			return state, inspectErr
		}
		var existing *task.Process
		existing, err = b.api.Process(ctx, c.id, "")
		pid = int(existing.GetPid())
	}
	if err != nil {
		return backend.State{}, containerdapi.Failure("create the container's task", err)
	}

	// The process exists but does not run yet, so it cannot exit or close a stream before we have looked.
	started.PID, started.Shim = pid, findShim(pid, c)
	if s.sandboxed {
		started.Shim.Outputs = nil // Only the task's deletion shows that such a shim has passed on all output.
	} else {
		started.OOM.Path = s.onHost.Cgroup.Path
	}
	created(pid)
	started.StartedAt = time.Now()
	// On a full disk the container still starts; only recovery would know less.
	_ = taskFile.Save(c.dir, *started)
	c.updateCache(func(cached *cache) { cached.task, cached.rootfs = started, nil })
	if _, err := b.api.Tasks.Start(ctx, &tasksapi.StartRequest{ContainerID: c.id}); err != nil {
		if code := containerdapi.Code(err); code == codes.Unavailable || ctx.Err() != nil {
			// The start may have worked, and the task may end before the daemon is back to tell us.
			b.startExitWait(c)
		}
		return backend.State{}, containerdapi.Failure("start the container's task", err)
	}
	b.startExitWait(c)
	if started.Sandboxed {
		c.holdInput(b.life, closedInputAfter)
	}
	state := started.state(backend.Running)
	state.Sandboxed = s.sandboxed
	return state, nil
}

func (t *taskInfo) state(phase backend.Phase) backend.State {
	if t == nil {
		return backend.State{Phase: phase}
	}
	state := backend.State{Phase: phase, StartedAt: t.StartedAt, LayerDir: t.LayerDir}
	if phase == backend.Running {
		state.PID = t.PID
	}
	return state
}
