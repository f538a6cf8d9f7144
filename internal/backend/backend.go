// Package backend is the contract between the core, which knows CRI, and the two backends, which
// know their daemon. A backend only makes processes and images exist.
//
// Every method is safe for concurrent use and returns once its context ends. Errors carry a class
// from package errclass: Unavailable when the daemon cannot be reached, NotFound for an absent
// object, Unsupported (naming the CRI field, the reason and what would work) for what the daemon
// cannot do. Arguments and results are immutable once passed.
package backend

import (
	"context"
	"io"
	"syscall"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/crilog"
)

// Backend runs containers on one daemon.
//
// The core never calls Start, Update, Release or Remove at once for one container. Any other
// method may overlap them. A backend keeps nothing that it cannot rebuild from the daemon and from
// Ref.Dir: any method may be the first after a restart.
type Backend interface {
	Daemon
	LinkReader

	// CreatePause creates a pod's pause container, not yet started, and returns its ID.
	CreatePause(ctx context.Context, pause *Pause) (id string, err error)
	// Create creates a container, not yet started, and returns its ID. After an error the core calls Remove.
	Create(ctx context.Context, container *Container) (id string, err error)
	// Start starts a created container. The state is Running, or Exited if it has already ended.
	Start(ctx context.Context, ref Ref) (State, error)
	// StartPause is Start for a pause container. A backend that does not join by path may call made, which
	// does not block, as soon as the process and its namespaces exist. The start can still fail after that.
	StartPause(ctx context.Context, ref Ref, made func(pid int)) (State, error)
	// AbortStart kills what a start of the container has running, whoever asked for it, so that the
	// daemon fails that start and cleans up. It does not wait, and the core calls it again and again.
	AbortStart(ctx context.Context, ref Ref)
	// Inspect returns the true state, however long the daemon or a shim takes. With an Exited state,
	// all output is in the spool.
	Inspect(ctx context.Context, ref Ref) (State, error)
	// Signal signals the main process; SIGKILL ends all of the container. It is no error if it has ended.
	Signal(ctx context.Context, ref Ref, signal syscall.Signal) error
	// Update applies a whole new set of resources to a created or running container.
	Update(ctx context.Context, ref Ref, resources *runtimeapi.LinuxContainerResources) error
	// Release frees what an ended container holds, except its writable layer. The core has saved the
	// exit, so the daemon may now forget it. It also undoes a failed start, and is idempotent.
	Release(ctx context.Context, ref Ref) error
	// Remove kills and removes a container in any state, with its layer and every mount under ref.Dir.
	// It is idempotent, and finds a half-created container by ref.Key when ref.ID is empty.
	Remove(ctx context.Context, ref Ref) error
	// ReleasePod frees what a pod's containers shared, once all are removed. It does not ask the daemon.
	ReleasePod(ctx context.Context, key string)

	// Exec runs a command as the container's user and returns its exit code. When ctx ends, the
	// command and its children are killed. Once the command has exited, all that it wrote is
	// delivered however slow the reader, but a background child's hold on the streams is not waited for.
	// It calls created, on the caller's goroutine, with the exec's ID before the command can start.
	// If the OCI runtime will not run the command, the error is an ExecRefused.
	Exec(ctx context.Context, ref Ref, command []string, streams Streams, created func(execID string)) (int, error)
	// EndExec kills a command that no caller waits for, with its children, unless it has exited.
	EndExec(ctx context.Context, ref Ref, execID string) error
	// Attach joins the main process's streams until it exits or ctx ends. A daemon with no attach
	// of its own takes the output from tap.
	Attach(ctx context.Context, ref Ref, streams Streams, tap Tap) error

	// Spool says where the container's output goes. It does not ask the daemon.
	Spool(ref Ref) crilog.Source
	// Accounts reads an image's /etc/passwd and /etc/group. The core caches the answer.
	Accounts(ctx context.Context, image *Image) (Accounts, error)
	// Describe returns, as JSON, what the daemon holds for the container, for verbose status.
	Describe(ctx context.Context, ref Ref) ([]byte, error)
}

// Daemon is what the supervisor needs to follow a daemon through its restarts.
type Daemon interface {
	// Traits says what is known without a connection.
	Traits() Traits
	// Connect describes the daemon, and changes nothing there. It cuts no call or stream that is under way.
	Connect(ctx context.Context) (*Facts, error)
	// Ping checks cheaply that the daemon answers.
	Ping(ctx context.Context) error
	// Watch returns once subscribed. It then calls changed, which does not block, with the ID of each
	// of our containers that may have started, exited or gone. An exit is hinted as soon as Inspect
	// would show it. The channel gets one error when the subscription or ctx ends.
	Watch(ctx context.Context, changed func(id string)) (<-chan error, error)
	// List returns every container that carries our owner label, but for scratch containers in use.
	// It waits for no one container: where the phase is slow to come, it says Running.
	List(ctx context.Context) ([]Listed, error)
	// Strangers names the running pod containers that another CRI server has on this daemon.
	Strangers(ctx context.Context) ([]string, error)
	// Close drops the connection and leaves containers running.
	Close() error
}

// Ref names one of our containers, pause containers included.
type Ref struct {
	// ID is the daemon's 64-hex ID. It is empty until a create has returned it.
	ID string
	// Key is the core's 64-hex name, chosen before the create. A daemon that lets us choose uses it as the ID.
	Key string
	// Dir is an existing directory on disk for the backend's files. The core deletes it after Remove.
	Dir string
}

// Phase is where a container is in its life.
type Phase int

// The phases, in the only order that a container passes through them.
const (
	// Created means that the daemon has no trace of a start. containerd also says so after Release or a reboot.
	Created Phase = iota
	Running
	Exited
)

// StartErrorCode is the exit code that kubelet users know for a container that could not start.
const StartErrorCode = 128

// State is a container's state in the daemon. What the daemon does not know is zero.
type State struct {
	Phase      Phase
	PID        int
	StartedAt  time.Time
	FinishedAt time.Time
	ExitCode   int32
	// OOMKilled says that the kernel killed one of the container's processes for memory, perhaps not
	// the main one. It is settled in the first Exited state.
	OOMKilled bool
	// MayHaveRun marks a Created container that the daemon was asked to start, and has lost.
	MayHaveRun bool
	// KilledUnstarted marks an Exited container whose process was killed, and of whose start the backend knows nothing.
	KilledUnstarted bool
	// Message is the daemon's own account of a failure.
	Message string
	// LayerDir is the host directory that holds the writable layer.
	LayerDir string
}

// Listed is one of our containers as the daemon lists it. Its phase may lag behind Inspect's.
type Listed struct {
	ID        string
	Phase     Phase
	Labels    map[string]string
	CreatedAt time.Time
}

// Streams are the ends of an exec or attach. A nil stream was not asked for.
type Streams struct {
	Stdin  io.Reader
	Stdout io.Writer
	Stderr io.Writer
	TTY    bool
	Resize <-chan TerminalSize
}

// RuntimeExecFailed is how a shim begins its account of a command that the OCI runtime did not start
// (start in containerd's cmd/containerd-shim-runc-v2/process/exec.go).
const RuntimeExecFailed = "OCI runtime exec failed"

// ExecRefused is the error of a command that the OCI runtime did not start.
type ExecRefused struct{ Reason string }

func (e ExecRefused) Error() string { return "the command did not start: " + e.Reason }

// TerminalSize is a terminal's size in characters.
type TerminalSize struct{ Width, Height uint16 }

// Tap starts copying a container's raw output, from now on, to the writers that are not nil. The
// channel gets one result, when the container has ended and all is copied, or when ctx ends.
type Tap func(ctx context.Context, stdout, stderr io.Writer) <-chan error

// MaxAccountsFile is the most that is read of an image's /etc/passwd or /etc/group.
const MaxAccountsFile = 10 << 20

// Accounts are an image's /etc/passwd and /etc/group. A missing file is empty. Links are followed
// inside the image. One that is too large, or is no regular file, is an Invalid error.
type Accounts struct{ Passwd, Group []byte }

// Observer is told how long one request to a daemon or plugin took. Operations come from a small fixed set.
type Observer func(operation string, took time.Duration, err error)
