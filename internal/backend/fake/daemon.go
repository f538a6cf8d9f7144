// Package fake is a daemon in memory, with a backend for it. It passes the same contract as the real
// backends (package backendtest), needs no root, and runs on the virtual clock of testing/synctest.
//
// A [Daemon] stands for the node: it outlives each [Backend], as dockerd outlives criserver. Its exported
// methods are what a test can do to it from outside.
package fake

import (
	"maps"
	"slices"
	"sync"
	"syscall"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/state"
)

// Kind is the daemon that a fake imitates where the contract lets the two differ.
type Kind string

const (
	// Docker chooses IDs, gives every pod a pause container, and remembers an exit until the removal.
	Docker Kind = "docker"
	// Containerd takes keys as IDs, joins namespaces by path, and forgets an exit on Release and on a reboot.
	Containerd Kind = "containerd"
)

// Kinds is for a test that runs on both.
var Kinds = []Kind{Docker, Containerd}

// SandboxedHandler is a runtime handler whose processes cannot be signalled directly.
const SandboxedHandler = "sandboxed"

// Daemon is a fake daemon and its processes.
type Daemon struct {
	kind Kind

	mu         sync.Mutex
	containers map[string]*container
	images     map[string]*backend.Image
	watchers   map[*watcher]struct{}
	otherPods  []string
	lastPID    int
	down, mute bool
	hangStarts bool
	pluginOn   bool
	// thawed is set while the daemon is frozen, and closes when that ends.
	thawed chan struct{}
}

type container struct {
	Container
	ref       backend.Ref
	args      []string
	createdAt time.Time
	sandboxed bool
	main      *process
	execs     map[string]*process
	// hung is set while a start hangs, and closing it fails that start.
	hung chan struct{}
}

// Container is what a test can see of a container in the daemon.
type Container struct {
	ID     string
	Labels map[string]string
	State  backend.State
	// Handler is the one that it was created under.
	Handler backend.Handler
	// Resources are the limits in force.
	Resources *runtimeapi.LinuxContainerResources
	// Runs counts how often its command was started, and Execs the other commands that are running.
	Runs, Execs int
	// Signals are those that its main process has been sent.
	Signals []syscall.Signal
	// ExitCode is that of its last run, even after the daemon has forgotten it.
	ExitCode int32
	// Released is set once its exit has been freed.
	Released bool
}

// NewDaemon returns a daemon that is up, and has no image.
func NewDaemon(kind Kind) *Daemon {
	return &Daemon{
		kind: kind, containers: map[string]*container{}, images: map[string]*backend.Image{}, watchers: map[*watcher]struct{}{},
		lastPID: 1 << 22, // No real process has a PID this high.
	}
}

// Containers returns every container, pause containers included, by ID.
func (d *Daemon) Containers() map[string]Container {
	d.mu.Lock()
	defer d.mu.Unlock()
	all := map[string]Container{}
	for id, c := range d.containers {
		seen := c.Container
		seen.Execs, seen.Signals = len(c.execs), slices.Clone(c.Signals)
		all[id] = seen
	}
	return all
}

// SetDown stops or starts the daemon. Processes go on meanwhile.
func (d *Daemon) SetDown(down bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.down = down; down {
		for w := range d.watchers {
			w.end(errDown)
		}
	}
}

// SetFrozen makes every request wait, or lets them go on.
func (d *Daemon) SetFrozen(frozen bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case frozen && d.thawed == nil:
		d.thawed = make(chan struct{})
	case !frozen && d.thawed != nil:
		close(d.thawed)
		d.thawed = nil
	}
}

// DropEvents makes the daemon lose its events, or stop that.
func (d *Daemon) DropEvents(drop bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.mute = drop
}

// HangStarts makes each new start hang until it is aborted, or stop that.
func (d *Daemon) HangStarts(hang bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.hangStarts = hang
}

// SetPluginOn says, from the next connection on, whether containerd's CRI plugin runs.
func (d *Daemon) SetPluginOn(on bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.pluginOn = on
}

// SetOtherPods names the running containers of another CRI server.
func (d *Daemon) SetOtherPods(names ...string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.otherPods = names
}

// RunForeign runs a container that has none of our labels, as cri-dockerd does. Its output goes to files in dir.
func (d *Daemon) RunForeign(dir string, args ...string) (id string, pid int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	id = state.NewKey()
	c := &container{Container: Container{ID: id}, ref: backend.Ref{Dir: dir}, args: args, createdAt: time.Now(), execs: map[string]*process{}}
	d.containers[id] = c
	d.run(c)
	return id, c.State.PID
}

// Exit ends a container's main process with this code, and reports whether it was running.
func (d *Daemon) Exit(id string, code int32) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	c := d.containers[id]
	return c != nil && d.exit(c, code)
}

// OOMKill ends a container's main process as the kernel does, and lets the daemon hear of it.
func (d *Daemon) OOMKill(id string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if c := d.containers[id]; c != nil && d.exit(c, backend.KilledCode) {
		c.State.OOMKilled = true
	}
}

// Restart runs an exited container again, as `docker start` does.
func (d *Daemon) Restart(id string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if c := d.containers[id]; c != nil && c.main == nil {
		d.run(c)
	}
}

// Delete removes a container, as `docker rm -f` does.
func (d *Daemon) Delete(id string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.remove(id)
}

// Reboot ends every process without a word. A test ends with it, so that no goroutine is left.
func (d *Daemon) Reboot() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, c := range d.containers {
		c.abortStart()
		if d.exit(c, 255) && d.kind == Containerd {
			c.State = backend.State{Phase: backend.Created, MayHaveRun: true}
		}
	}
}

// SignalProcess is host.Signal: it works without the daemon, on a process that is in that container.
func (d *Daemon) SignalProcess(pid int, id string, signal syscall.Signal) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	c := d.containers[id]
	if c == nil || c.main == nil || c.State.PID != pid {
		return false
	}
	if c.sandboxed {
		panic("a sandbox's process was signalled as if it were the container's")
	}
	d.signal(c, signal)
	return true
}

// Alive reports whether a container's main process has this PID.
func (d *Daemon) Alive(pid int) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.ContainsFunc(slices.Collect(maps.Values(d.containers)), func(c *container) bool { return c.main != nil && c.State.PID == pid })
}
