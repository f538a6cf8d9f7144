package backend

import (
	"cmp"
	"path/filepath"
	"reflect"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
)

// RuncHandler is the handler that exists without being configured.
const RuncHandler = "runc"

// Handlers are the runtime handlers as the operator configured them.
type Handlers struct {
	// Default is empty unless the operator named one.
	Default string
	// Entries are by name. One with the empty name is the default, unless another is named.
	Entries map[string]HandlerEntry
}

// HandlerEntry is one configured handler. Docker takes its runtimes from daemon.json, and ignores Runtime.
type HandlerEntry struct {
	Runtime  HandlerRuntime
	Settings HandlerSettings
}

// DefaultName names the handler of pods that name none. usual is the backend's own choice.
func (h Handlers) DefaultName(usual string) string {
	if _, unnamed := h.Entries[""]; unnamed {
		return h.Default
	}
	return cmp.Or(h.Default, usual)
}

// HandlerRuntime is what runs a handler's containers. A pod keeps the one that it started with.
type HandlerRuntime struct {
	// Type is containerd's runtime type. On Docker it is a runtime of daemon.json, or empty for Docker's default.
	Type string
	// Shim is the shim's path, or empty for the one that containerd finds by Type.
	Shim string
	// Binary is the OCI runtime that runc's shim runs.
	Binary string
	// Options are the shim's, as the TOML of an options table in containerd's configuration.
	Options     string
	Snapshotter string
}

// IsRunsc recognises gVisor's OCI runtime. Under runc's shim it cannot add a container to a sandbox: it takes
// that container's streams from "runsc start", whose output the shim reads to its end.
func IsRunsc(binary string) bool { return strings.HasPrefix(filepath.Base(binary), "runsc") }

// HandlerSettings shape a handler's containers. Each container takes those in effect when it is created.
type HandlerSettings struct {
	// PodAnnotations and ContainerAnnotations are path.Match patterns. The core applies them, in Process.Annotations.
	PodAnnotations, ContainerAnnotations []string
	// NoHostDevices keeps the node's devices out of a privileged container. With AllDevicesAllowed, it may
	// still use any device whose node it makes.
	NoHostDevices, AllDevicesAllowed bool
	// CgroupWritable lets an unprivileged container write to its own cgroup.
	CgroupWritable bool
	// BaseSpec, unless nil, is what a workload's OCI spec starts from.
	BaseSpec *specs.Spec
}

// IsZero reports whether the settings change nothing.
func (s HandlerSettings) IsZero() bool { return reflect.ValueOf(s).IsZero() }

// Handler is a runtime handler as the daemon has it.
type Handler struct {
	// Name is what a RuntimeClass calls it. Resolved is the same, but for the default: there it is the
	// name of the handler that the empty name stands for, if that has one.
	Name, Resolved string
	Runtime        HandlerRuntime
	Settings       HandlerSettings
	// Answered is set if the runtime said what it offers, which shows that the daemon finds its programs.
	Answered bool
	// Sandboxed is set for a runtime, such as a virtual machine, that needs a pause container.
	Sandboxed         bool
	RecursiveReadOnly bool
	UserNamespaces    bool
	// Unpack is how layers get into the handler's snapshotter.
	Unpack UnpackMode
}

// HandlerFault says why a configured handler is off, or cannot do all that its entry asks for.
type HandlerFault struct {
	Handler string
	// Default is set if the handler is off, and pods that name none would have had it.
	Default bool
	// Problem and Fix are sentences.
	Problem, Fix string
}
