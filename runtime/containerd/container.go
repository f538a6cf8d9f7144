package containerd

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	"github.com/containerd/containerd/v2/core/mount"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sync/semaphore"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/spec/ocispec"
	"github.com/criserver/criserver/internal/state"
)

// Labels on a container's record, for what its spec does not say. They are stored state.
const (
	labelSandboxed = "io.criserver.sandboxed"
	labelStdin     = "io.criserver.stdin"
	labelStdinOnce = "io.criserver.stdin-once"
	// labelJoin holds the ID of the container whose PID namespace is joined.
	labelJoin = "io.criserver.join"
	// labelKind is the CRI plugin's mark on its containers.
	labelKind = "io.cri-containerd.kind"
)

// The files in a container's directory. Their names are stored state.
const (
	stdinFIFO    = "stdin"
	stdoutSpool  = "stdout"
	stderrSpool  = "stderr"
	terminalFIFO = "terminal"
	// undoingFile marks a task that never ran and is being killed, so that its exit is not the container's.
	undoingFile = "undoing"
	imagesDir   = "images"
	volumesDir  = "volumes"

	launchNote state.JSONFile[launch] = "launch.json"
	exitNote   state.JSONFile[exit]   = "exit.json"
)

// A container is what we remember of one, to spare the daemon. All of it can be read again from the
// daemon and from dir.
type container struct {
	id, dir string
	// restore reads the directory on first use.
	restore sync.Once
	// reaping is held while the task is being deleted.
	reaping *semaphore.Weighted

	sawOOM atomic.Bool
	// interrupted is set once a start has been undone.
	interrupted atomic.Bool
	// wait is set while a goroutine waits for the exit.
	wait atomic.Pointer[exitWait]
	// stopCreating ends the waits and retries of the latest start.
	stopCreating atomic.Pointer[context.CancelFunc]

	mu sync.Mutex
	knowledge
	// copies are by the name of their spool.
	copies map[string]*spoolCopy
}

// knowledge holds pointers to values that never change. Nil means not known.
type knowledge struct {
	plan   *plan
	launch *launch
	exit   *exit
	// rootfs is kept from the create to the start.
	rootfs []mount.Mount
	// drained is set once all output is in the spool, and reaped once we have deleted the task.
	drained, reaped bool
}

// A plan is the part of a container's record that later calls need.
type plan struct {
	process     *specs.Process
	podID       string
	snapshotter string
	cgroupsPath string
	mountLabel  string
	joinID      string
	joinPID     int
	pause       bool
	sandboxed   bool
	stdin       bool
	stdinOnce   bool
}

func newPlan(record *containersapi.Container, spec *specs.Spec) *plan {
	labels := record.GetLabels()
	flag := func(name string) bool { return labels[name] == strconv.FormatBool(true) }
	p := &plan{
		process:     spec.Process,
		podID:       spec.Annotations[ocispec.AnnotationSandboxID],
		snapshotter: record.GetSnapshotter(),
		cgroupsPath: spec.Linux.CgroupsPath,
		mountLabel:  spec.Linux.MountLabel,
		joinID:      labels[labelJoin],
		pause:       labels[backend.LabelRole] == backend.RolePause,
		sandboxed:   flag(labelSandboxed),
		stdin:       flag(labelStdin),
		stdinOnce:   flag(labelStdinOnce),
	}
	for _, namespace := range spec.Linux.Namespaces {
		if namespace.Type == specs.PIDNamespace {
			_, _ = fmt.Sscanf(namespace.Path, "/proc/%d/ns/pid", &p.joinPID)
		}
	}
	return p
}

func (c *container) path(name ...string) string {
	return filepath.Join(c.dir, filepath.Join(name...))
}

func (c *container) snapshot() knowledge {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.knowledge
}

func (c *container) learn(change func(*knowledge)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.knowledge)
}

// track returns our memory of a container. The first use after a restart resumes its terminal and
// the wait for its exit, neither of which needs the daemon.
func (b *Backend) track(ref backend.Ref) *container {
	id := cmp.Or(ref.ID, ref.Key)
	b.mu.Lock()
	c := b.containers[id]
	if c == nil {
		c = &container{id: id, dir: ref.Dir, reaping: semaphore.NewWeighted(1)}
		b.containers[id] = c
	}
	b.mu.Unlock()
	c.restore.Do(func() {
		b.rescuing.Do(func() { go b.rescueOutputs() })
		started, ended := launchNote.Load(c.dir), exitNote.Load(c.dir)
		c.learn(func(k *knowledge) { k.launch, k.exit = started, ended })
		if started != nil && ended == nil {
			if started.Terminal {
				// The FIFO is gone if the container was released.
				_ = c.copyTerminal(b.life)
			}
			b.await(c)
		}
	})
	return c
}

func (b *Backend) known(id string) *container {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.containers[id]
}

func (b *Backend) forget(c *container) {
	c.closeFiles()
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.containers, c.id)
}

// open returns the connection, a container of ours and its plan.
func (b *Backend) open(ctx context.Context, ref backend.Ref) (*connection, *container, *plan, error) {
	daemon, err := b.daemon()
	if err != nil {
		return nil, nil, nil, err
	}
	c := b.track(ref)
	if p := c.snapshot().plan; p != nil {
		return daemon, c, p, nil
	}
	record, spec, err := b.record(ctx, daemon, c.id)
	if err != nil {
		if absent(err) {
			b.forget(c)
		}
		return nil, nil, nil, err
	}
	p := newPlan(record, spec)
	c.learn(func(k *knowledge) { k.plan = p })
	return daemon, c, p, nil
}

// record reads a container from the daemon. One that is not ours does not exist.
func (b *Backend) record(ctx context.Context, daemon *connection, id string) (*containersapi.Container, *specs.Spec, error) {
	reply, err := daemon.records.Get(ctx, &containersapi.GetContainerRequest{ID: id})
	if err != nil {
		return nil, nil, failure("read container "+id, err)
	}
	record := reply.GetContainer()
	if record.GetLabels()[backend.LabelOwner] != b.options.Owner {
		return nil, nil, errclass.NotFound.Errorf("container %s belongs to another client of containerd", id)
	}
	spec := &specs.Spec{Process: &specs.Process{}, Linux: &specs.Linux{Resources: &specs.LinuxResources{}}}
	if err := json.Unmarshal(record.GetSpec().GetValue(), spec); err != nil {
		return nil, nil, fmt.Errorf("read the OCI spec of container %s: %w", id, err)
	}
	return record, spec, nil
}

// Describe implements backend.Backend.
func (b *Backend) Describe(ctx context.Context, ref backend.Ref) ([]byte, error) {
	daemon, err := b.daemon()
	if err != nil {
		return nil, err
	}
	record, spec, err := b.record(ctx, daemon, cmp.Or(ref.ID, ref.Key))
	if err != nil {
		return nil, err
	}
	return json.Marshal(struct {
		Namespace   string            `json:"namespace"`
		RuntimeType string            `json:"runtimeType"`
		Snapshotter string            `json:"snapshotter"`
		SnapshotKey string            `json:"snapshotKey"`
		Labels      map[string]string `json:"labels"`
		RuntimeSpec *specs.Spec       `json:"runtimeSpec"`
	}{b.options.Namespace, record.GetRuntime().GetName(), record.GetSnapshotter(), record.GetSnapshotKey(), record.GetLabels(), spec})
}
