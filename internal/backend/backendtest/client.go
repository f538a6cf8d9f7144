// Package backendtest is the contract of package backend, as tests. The fake passes it without root, and
// the real backends pass it on real daemons, so what the core's tests assume of the fake holds for them.
package backendtest

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/crilog"
	"github.com/criserver/criserver/internal/spec"
	"github.com/criserver/criserver/internal/state"
)

// patience is how long a test waits for anything. It suits a loaded machine.
const patience = 2 * time.Minute

// LongCommand is what the contract runs where a command must be killed.
const LongCommand = "sleep 601"

// Backend is all that a server needs of a daemon.
type Backend interface {
	backend.Backend
	backend.ImageStore
}

// Subject is a backend under test, with its daemon.
type Subject struct {
	// New returns a backend that remembers nothing, as after a restart of the server.
	New func(t *testing.T) Backend
	// Owner is the owner label that those backends go by.
	Owner string
	// Image has sh, and PauseImage a program that waits. Both can be pulled.
	Image, PauseImage string
	// Commands counts the processes that run LongCommand in a container.
	Commands func(t *testing.T, ref backend.Ref) int
	// SetDown stops or starts the daemon, and leaves its containers running.
	SetDown func(t *testing.T, down bool)
}

// A client uses a backend as the core does, in one pod on the node's namespaces.
type client struct {
	Backend
	t        *testing.T
	ctx      context.Context
	subject  Subject
	facts    *backend.Facts
	resolver *spec.Resolver
	pod      *backend.Pod
	// events holds the IDs that Watch has reported, and lost gets the end of that subscription.
	events sync.Map
	lost   <-chan error
}

func newClient(t *testing.T, subject Subject) *client {
	c := &client{t: t, ctx: context.WithoutCancel(t.Context()), subject: subject}
	t.Cleanup(func() { assert.NoError(t, c.Close()) })
	c.restart()
	var err error
	c.resolver, err = spec.NewResolver(spec.Options{Facts: func() *backend.Facts { return c.facts }, Images: images{c}, ImageFiles: c})
	require.NoError(t, err)
	return c
}

// restart replaces the backend by a new one.
func (c *client) restart() {
	if c.Backend != nil {
		require.NoError(c.t, c.Close())
	}
	c.Backend = c.subject.New(c.t)
	c.connect()
}

func (c *client) connect() {
	c.eventually("the daemon answers", func() bool {
		var err error
		c.facts, err = c.Connect(c.ctx)
		return err == nil
	})
	var err error
	c.lost, err = c.Watch(c.t.Context(), func(id string) { c.events.Store(id, true) })
	require.NoError(c.t, err)
}

func (c *client) eventually(what string, holds func() bool) {
	c.t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(5 * time.Millisecond) {
		require.True(c.t, time.Now().Before(deadline), "gave up waiting until %s", what)
	}
}

// images gives the resolver the subject's two images.
type images struct{ c *client }

func (i images) Resolve(ctx context.Context, name string) (*backend.Image, error) {
	if image, err := i.c.Image(ctx, name); err == nil {
		return image, nil
	}
	return i.c.Pull(ctx, backend.Pull{Reference: name})
}

func (i images) Pause(ctx context.Context, _ string) (*backend.Image, error) {
	return i.Resolve(ctx, i.c.subject.PauseImage)
}

// complete names a new container, which is removed when the test ends.
func (c *client) complete(process *backend.Process, key, role string) {
	ref := backend.Ref{Key: key, Dir: c.t.TempDir()}
	process.Ref, process.Pod = ref, c.pod
	process.Labels = map[string]string{backend.LabelOwner: c.subject.Owner, backend.LabelKey: key, backend.LabelRole: role}
	c.t.Cleanup(func() { assert.NoError(c.t, c.Remove(c.ctx, ref)) })
}

// runPod starts the pod's pause container.
func (c *client) runPod() (pause backend.Ref) {
	key := state.NewKey()
	onNode := &runtimeapi.NamespaceOption{Network: runtimeapi.NamespaceMode_NODE, Ipc: runtimeapi.NamespaceMode_NODE}
	c.pod = &backend.Pod{Key: key, CgroupDriver: cmp.Or(c.facts.CgroupDriver, backend.Cgroupfs), Config: &runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Name: "pod", Namespace: "contract", Uid: key[:12]},
		Linux:    &runtimeapi.LinuxPodSandboxConfig{SecurityContext: &runtimeapi.LinuxSandboxSecurityContext{NamespaceOptions: onNode}},
	}}
	c.t.Cleanup(func() { c.ReleasePod(c.ctx, key) })
	request, err := c.resolver.Pause(c.ctx, spec.Pod{Pod: c.pod})
	require.NoError(c.t, err)
	c.complete(&request.Process, key, backend.RolePause)
	pause = request.Ref
	pause.ID, err = c.CreatePause(c.ctx, request)
	require.NoError(c.t, err)
	require.Equal(c.t, backend.Running, c.start(pause).Phase)
	joined := *c.pod
	joined.ID, joined.PauseID = pause.ID, pause.ID
	c.pod = &joined
	return pause
}

func shell(script string) []string { return []string{"sh", "-c", script} }

// sleeper exits with 7 on SIGTERM, once it has said that it is ready.
var sleeper = shell("trap 'exit 7' TERM; echo ready; sleep 600 & wait")

func (c *client) create(command []string) backend.Ref {
	if c.pod == nil {
		c.runPod()
	}
	key := state.NewKey()
	resolved, err := c.resolver.Container(c.ctx, spec.Pod{Pod: c.pod}, &runtimeapi.ContainerConfig{
		Metadata: &runtimeapi.ContainerMetadata{Name: key[:12]}, Image: &runtimeapi.ImageSpec{Image: c.subject.Image}, Command: command,
	}, func(string) {})
	require.NoError(c.t, err)
	request := &resolved.Container
	request.PIDMode = runtimeapi.NamespaceMode_CONTAINER
	c.complete(&request.Process, key, backend.RoleContainer)
	ref := request.Ref
	ref.ID, err = c.Create(c.ctx, request)
	require.NoError(c.t, err)
	return ref
}

func (c *client) start(ref backend.Ref) backend.State {
	started, err := c.StartTask(c.ctx, ref, func(int) {})
	require.NoError(c.t, err)
	return started
}

// runSleeper returns once the sleeper has set its trap.
func (c *client) runSleeper() backend.Ref {
	ref := c.create(sleeper)
	c.start(ref)
	c.eventually("the sleeper is ready", func() bool { return strings.Contains(c.output(ref), "ready") })
	return ref
}

func (c *client) inspect(ref backend.Ref) backend.State {
	found, err := c.Inspect(c.ctx, ref)
	require.NoError(c.t, err)
	return found
}

func (c *client) awaitExit(ref backend.Ref) (exited backend.State) {
	c.eventually("the container exits", func() bool {
		exited = c.inspect(ref)
		return exited.Phase == backend.Exited
	})
	return exited
}

// listed returns the container's entry in a list, or nil.
func (c *client) listed(ref backend.Ref) *backend.Listed {
	all, err := c.List(c.ctx)
	require.NoError(c.t, err)
	for _, item := range all {
		if item.ID == ref.ID {
			return &item
		}
	}
	return nil
}

// output is the raw content of the container's spool files.
func (c *client) output(ref backend.Ref) (text string) {
	spool := c.Spool(ref)
	for _, path := range []string{spool.JSONFile, spool.Stdout, spool.Stderr} {
		content, _ := os.ReadFile(path) // A backend has only some of these.
		text += string(content)
	}
	return text
}

// follow copies the container's output to a log, as the core does.
func (c *client) follow(ref backend.Ref) (follower *crilog.Follower, logPath string) {
	logs, err := crilog.NewManager(crilog.Counters{}, crilog.DefaultMaxLine)
	require.NoError(c.t, err)
	c.t.Cleanup(func() { assert.NoError(c.t, logs.Close()) })
	dir := c.t.TempDir()
	follower, err = logs.Follow(c.Spool(ref), dir, "log", filepath.Join(dir, "cursor"))
	require.NoError(c.t, err)
	return follower, filepath.Join(dir, "log")
}

// buffer is an output stream that a test may read while it is written.
type buffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *buffer) Write(data []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(data)
}

func (b *buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}
