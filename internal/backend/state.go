package backend

import "time"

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

const (
	// StartErrorCode is the exit code that kubelet users know for a container that could not start.
	StartErrorCode = 128
	// KilledCode is the exit code after SIGKILL.
	KilledCode = 128 + 9
)

// State is a container's state in the daemon. What the daemon does not know is zero.
type State struct {
	Phase      Phase
	PID        int
	StartedAt  time.Time
	FinishedAt time.Time
	ExitCode   int32
	// Sandboxed says that PID may be a sandbox's process, such as a hypervisor, and not the container's own.
	Sandboxed bool
	// OOMKilled says that the backend saw an OOM kill in the container. It misses some, so the core watches the kernel too.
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

// Cgroup is where the kernel keeps a container's processes.
type Cgroup struct {
	// Path is a path in the hierarchy. It is empty if it is not known, or says nothing of the container's own processes.
	Path string
	// Scope marks a systemd scope, which systemd makes at the start and removes as soon as it is empty.
	Scope bool
	// OOMKillsBefore is Container.oom_kills_before in state.proto, where an earlier release kept it in the backend's files.
	OOMKillsBefore *uint64
}
