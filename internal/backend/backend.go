// Package backend is the contract between the core, which knows CRI, and the two backends, which
// know their daemon. A backend reports facts and carries out steps. It decides nothing that the two
// could decide differently.
//
// Every method is safe for concurrent use and returns once its context ends. Errors carry a class
// from package errclass: Unavailable when the daemon cannot be reached, NotFound for an absent
// object, Unsupported (naming the CRI field, the reason and what would work) for what the daemon
// cannot do. Arguments and results are immutable once passed.
package backend

import (
	"context"
	"syscall"
	"time"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/crilog"
)

// Backend runs containers on one daemon.
//
// The core never calls StartTask, Update, Release or Remove at once for one container. Any other
// method may overlap them. A backend keeps nothing that it cannot rebuild from the daemon and from
// Ref.Dir: any method may be the first after a restart.
type Backend interface {
	Daemon
	Containers
	Tasks
	Commands
	ImageFiles
}

// Daemon is what the supervisor needs to follow a daemon through its restarts.
type Daemon interface {
	// Traits says what is known without a connection.
	Traits() Traits
	// Connect describes the daemon, and changes nothing there. It cuts no call or stream that is under way.
	Connect(ctx context.Context) (*Facts, error)
	// SetHandlers replaces the handlers that each Connect from now on describes, and returns the former ones.
	SetHandlers(handlers Handlers) (former Handlers)
	// Ping checks cheaply that the daemon answers.
	Ping(ctx context.Context) error
	// Watch returns once subscribed. It then calls changed, which does not block, with the ID of each
	// of our containers that may have started, exited or gone, and perhaps of another server's. An exit
	// is hinted as soon as Inspect would show it. The channel gets one error when the subscription or ctx ends.
	Watch(ctx context.Context, changed func(id string)) (<-chan error, error)
	// List returns every container that carries our owner label, but for scratch containers in use.
	// An Adopter also lists cri-dockerd's, adopted or not. They have none of our labels.
	// It waits for no one container: where the phase is slow to come, it says Running.
	List(ctx context.Context) ([]Listed, error)
	// Strangers names the running pod containers that another CRI server has on this daemon.
	Strangers(ctx context.Context) ([]string, error)
	// Close drops the connection and leaves containers running.
	Close() error
}

// Containers keeps containers in the daemon, whether or not they have a process.
type Containers interface {
	// CreatePause creates a pod's pause container, not yet started, and returns its ID.
	CreatePause(ctx context.Context, pause *Pause) (id string, err error)
	// Create creates a container, not yet started, and returns its ID. After an error the core calls Remove.
	Create(ctx context.Context, container *Container) (id string, err error)
	// Update applies a whole new set of resources to a created or running container. The core sets the OOM score.
	Update(ctx context.Context, ref Ref, resources *runtimeapi.LinuxContainerResources) error
	// Remove kills and removes a container in any state, with its layer and every mount under ref.Dir.
	// It is idempotent, and finds a half-created container by ref.Key when ref.ID is empty.
	Remove(ctx context.Context, ref Ref) error
	// ReleasePod frees what a pod's containers shared, once all are removed. It does not ask the daemon.
	ReleasePod(ctx context.Context, key string)
	// Spool says where the container's output goes. It does not ask the daemon.
	Spool(ref Ref) crilog.Source
	// Cgroup says where the container's processes are, or will be once it starts. It asks no shim.
	Cgroup(ctx context.Context, ref Ref) (Cgroup, error)
	// Describe returns, as JSON, what the daemon holds for the container, for verbose status. It has the keys of a Description.
	Describe(ctx context.Context, ref Ref) ([]byte, error)
}

// Tasks runs the main process of a container.
type Tasks interface {
	// StartTask starts a created container. The state is Running, or Exited if it has already ended.
	//
	// It may call created, which does not block, once the process exists with its namespaces and its
	// cgroup. The call may come from any goroutine, and the start can still fail after it.
	StartTask(ctx context.Context, ref Ref, created func(pid int)) (State, error)
	// AbortStart kills what a start of the container has running, whoever asked for it, so that the
	// daemon fails that start and cleans up. It does not wait, and the core calls it again and again.
	AbortStart(ctx context.Context, ref Ref)
	// Inspect returns the true state, however long the daemon or a shim takes. With an Exited state,
	// all output is in the spool.
	Inspect(ctx context.Context, ref Ref) (State, error)
	// Signal has the daemon signal the main process; SIGKILL ends all of the container, even a paused
	// one. It is no error if it has ended.
	Signal(ctx context.Context, ref Ref, signal syscall.Signal) error
	// Release frees what an ended container holds, except its writable layer. The core has saved the
	// exit, so the daemon may now forget it. It also undoes a failed start, and is idempotent.
	Release(ctx context.Context, ref Ref) error
}

// Commands reaches into a running container.
type Commands interface {
	// Exec runs a command as the container's user and returns its exit code. Once the command has
	// exited, all that it wrote is delivered however slow the reader, but a background child's hold on
	// the streams is not waited for. If the OCI runtime will not run the command, the error is an ExecRefused.
	//
	// It calls created, on the caller's goroutine, with the exec's ID before the command can start.
	//
	// When ctx ends it kills the command and its children, and returns only after that, however long a
	// slow daemon makes it take. A command that had exited by ctx's deadline still gives its exit code.
	Exec(ctx context.Context, ref Ref, command []string, streams Streams, created func(execID string)) (int, error)
	// EndExec kills a command that no caller waits for, with its children, unless it has exited.
	EndExec(ctx context.Context, ref Ref, execID string) error
	// Attach joins the main process's streams until it exits or ctx ends. A daemon with no attach
	// of its own takes the output from tap.
	Attach(ctx context.Context, ref Ref, streams Streams, tap Tap) error
}

// ImageFiles reads the files of an image. That is slow, so the core caches the answers.
type ImageFiles interface {
	// Accounts reads an image's /etc/passwd and /etc/group.
	Accounts(ctx context.Context, image *Image) (Accounts, error)
	// ReadLinks lends read a view of an image's directories and symbolic links.
	ReadLinks(ctx context.Context, image *Image, read func(Readlink) error) error
}

// SpecEditor is an optional ability of a backend that writes each container's OCI spec itself. NRI needs it.
type SpecEditor interface {
	// CreateEdited is Create, and lets edit change the finished spec or refuse it.
	CreateEdited(ctx context.Context, container *Container, edit func(*specs.Spec) error) (id string, err error)
}

// Adopter is an optional ability of a backend on whose daemon cri-dockerd runs pods.
type Adopter interface {
	// Adopt saves in ref.Dir what the other methods need for a container that cri-dockerd made, and returns
	// the directory of its writable layer. It changes nothing in the daemon. ref.Key is the container's ID.
	Adopt(ctx context.Context, ref Ref) (layerDir string, err error)
}

// Observer is told how long one request to a daemon or plugin took. Operations come from a small fixed set.
type Observer func(operation string, took time.Duration, err error)
