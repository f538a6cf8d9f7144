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
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/internal/host/containerdapi"
	"github.com/criserver/criserver/internal/host/shim"
	"github.com/criserver/criserver/internal/spec/ocispec"
	"github.com/criserver/criserver/internal/state"
)

// Labels on a container's record, for what its spec does not say. They are stored state.
const (
	labelSandboxed = "io.criserver.sandboxed"
	labelStdin     = "io.criserver.stdin"
	labelStdinOnce = "io.criserver.stdin-once"
	// labelShim holds the shim's path, where the handler names one.
	labelShim = "io.criserver.shim"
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
	// undoingFile marks a task that never ran and that we are killing. Its exit must not be reported as
	// the container's, even after our restart.
	undoingFile = "undoing"
	imagesDir   = "images"
	volumesDir  = "volumes"

	taskFile state.JSONFile[taskInfo] = "launch.json"
	exitFile state.JSONFile[exit]     = "exit.json"
)

// A container is our handle on one of containerd's. All that it holds can be read again from the daemon
// and from dir.
type container struct {
	id, dir string
	// restore reads the directory on first use.
	restore sync.Once
	// deletingTask is held while the task is being deleted.
	deletingTask *semaphore.Weighted

	// sawOOM is set once containerd has sent an OOM event for the task.
	sawOOM atomic.Bool
	// interrupted is set once a start has been undone.
	interrupted atomic.Bool
	// wait is set while a goroutine waits for the exit.
	wait atomic.Pointer[exitWait]
	// input is set once the stdin of a sandboxed container is being held open.
	input atomic.Pointer[heldInput]
	// createRetry is stopped by AbortStart.
	createRetry shim.CreateRetry

	mu sync.Mutex
	cache
	// copies are by the name of their spool.
	copies map[string]*spoolCopy
}

// A cache spares requests and file reads. Its pointers lead to values that never change, so a copy is
// safe to use without the lock. Nil means not known.
type cache struct {
	settings *settings
	task     *taskInfo
	exit     *exit
	// rootfs is kept from the create to the start.
	rootfs []mount.Mount
	// drained is set once all output is in the spool, and taskDeleted once we have deleted the task.
	drained, taskDeleted bool
}

// settings are the parts of a container's record and spec that the calls after its create need.
type settings struct {
	process     *specs.Process
	podID       string
	snapshotter string
	// shim and runcRoot are empty for containerd's defaults.
	shim, runcRoot string
	// onHost is where the kernel has the container. It says nothing of the processes in a sandbox.
	onHost     host.Container
	mountLabel string
	joinID     string
	joinPID    int
	pause      bool
	sandboxed  bool
	stdin      bool
	stdinOnce  bool
}

func newSettings(record *containersapi.Container, spec *specs.Spec) *settings {
	labels := record.GetLabels()
	flag := func(name string) bool { return labels[name] == strconv.FormatBool(true) }
	s := &settings{
		process:     spec.Process,
		podID:       spec.Annotations[ocispec.AnnotationSandboxID],
		snapshotter: record.GetSnapshotter(),
		shim:        labels[labelShim],
		runcRoot:    runcOptionsOf(record).GetRoot(),
		onHost:      host.ContainerAt(record.GetID(), spec.Linux.CgroupsPath),
		mountLabel:  spec.Linux.MountLabel,
		joinID:      labels[labelJoin],
		pause:       labels[backend.LabelRole] == backend.RolePause,
		sandboxed:   flag(labelSandboxed),
		stdin:       flag(labelStdin),
		stdinOnce:   flag(labelStdinOnce),
	}
	for _, namespace := range spec.Linux.Namespaces {
		if namespace.Type == specs.PIDNamespace {
			_, _ = fmt.Sscanf(namespace.Path, "/proc/%d/ns/pid", &s.joinPID)
		}
	}
	return s
}

func (c *container) path(name ...string) string {
	return filepath.Join(c.dir, filepath.Join(name...))
}

func (c *container) cached() cache {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cache
}

func (c *container) updateCache(change func(*cache)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.cache)
}

// track returns the handle on a container. The first use after our restart resumes the copy of its
// FIFOs and the wait for its exit, neither of which needs the daemon.
func (b *Backend) track(ref backend.Ref) *container {
	id := cmp.Or(ref.ID, ref.Key)
	b.mu.Lock()
	c := b.containers[id]
	if c == nil {
		c = &container{id: id, dir: ref.Dir, deletingTask: semaphore.NewWeighted(1)}
		b.containers[id] = c
	}
	b.mu.Unlock()
	c.restore.Do(func() {
		b.watchingOutputs.Do(func() { go b.watchShimOutputs() })
		started, ended := taskFile.Load(c.dir), exitFile.Load(c.dir)
		c.updateCache(func(cached *cache) { cached.task, cached.exit = started, ended })
		if started != nil && ended == nil {
			// The FIFOs are gone if the container was released.
			_ = c.copyStreams(b.life, started)
			if started.Sandboxed {
				c.holdInput(b.life, 0)
			}
			b.startExitWait(c)
		}
	})
	return c
}

// tracked returns nil for a container that no call has named yet.
func (b *Backend) tracked(id string) *container {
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

// open returns the handle on a container of ours, and its settings.
func (b *Backend) open(ctx context.Context, ref backend.Ref) (*container, *settings, error) {
	if _, err := b.connected(); err != nil {
		return nil, nil, err
	}
	c := b.track(ref)
	if s := c.cached().settings; s != nil {
		return c, s, nil
	}
	record, spec, err := b.record(ctx, c.id)
	if err != nil {
		if containerdapi.IsNotFound(err) {
			b.forget(c)
		}
		return nil, nil, err
	}
	s := newSettings(record, spec)
	c.updateCache(func(cached *cache) { cached.settings = s })
	return c, s, nil
}

// record reads a container from the daemon. One that is not ours does not exist.
func (b *Backend) record(ctx context.Context, id string) (*containersapi.Container, *specs.Spec, error) {
	reply, err := b.api.Records.Get(ctx, &containersapi.GetContainerRequest{ID: id})
	if err != nil {
		return nil, nil, containerdapi.Failure("read container "+id, err)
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

// Describe implements backend.Containers.
func (b *Backend) Describe(ctx context.Context, ref backend.Ref) ([]byte, error) {
	record, spec, err := b.record(ctx, cmp.Or(ref.ID, ref.Key))
	if err != nil {
		return nil, err
	}
	return json.Marshal(struct {
		Namespace string            `json:"namespace"`
		Labels    map[string]string `json:"labels"`
		backend.Description
	}{b.options.Namespace, record.GetLabels(), backend.Description{Runtime: containerdapi.RuntimeOf(record), Image: record.GetImage(), Spec: spec}})
}
