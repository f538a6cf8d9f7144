package backend

import (
	"fmt"
	"strings"

	"github.com/criserver/criserver/internal/errclass"
)

// The cgroup drivers.
const (
	Cgroupfs = "cgroupfs"
	Systemd  = "systemd"
)

// Traits are fixed for a backend.
type Traits struct {
	// Name is the CRI runtime name: docker or containerd.
	Name string
	// JoinsByPath is set where containers can join pinned namespaces. The core then makes a pod's
	// namespaces and /dev/shm, and chooses the cgroup driver. Otherwise every pod has a pause
	// container that makes them, and the driver is the daemon's.
	JoinsByPath bool
	// DataDir is the daemon's usual data directory, for a node where it has never answered.
	DataDir string
}

// Facts describe a connected daemon. Every feature in them was probed.
type Facts struct {
	Version    string
	APIVersion string
	// CgroupDriver is empty where the daemon has no say.
	CgroupDriver string
	// ImageDir and LayerDir are on the filesystems that hold images and writable layers.
	ImageDir string
	LayerDir string
	// KeepsContainers reports whether containers outlive a restart of the daemon.
	KeepsContainers bool
	// PluginOn is set while containerd's own CRI plugin runs, be that the containerd under Docker.
	PluginOn bool
	// Handlers are the runtime handlers. The default has the empty name.
	Handlers      []Handler
	HandlerFaults []HandlerFault
	// Entries are as configured. They include those that new pods cannot use: one that is off, and "" while
	// another is the default. Existing pods still take their settings.
	Entries map[string]HandlerEntry

	MountOptions              bool
	UserNamespacesHostNetwork bool
	// ForcesImageVolumes is set where the daemon gives each VOLUME of an image a volume, whatever it is asked.
	ForcesImageVolumes bool
	// IgnoresSELinux is set where the daemon would not apply SELinux labels.
	IgnoresSELinux bool
	// Lacks says, one sentence each, what this daemon cannot offer and what would.
	Lacks []string
	// Incomplete is set if a handler did not answer its probe in time. The core then asks again.
	Incomplete bool
}

// Handler finds a runtime handler by name.
func (f *Facts) Handler(name string) (Handler, bool) {
	for _, handler := range f.Handlers {
		if handler.Name == name {
			return handler, true
		}
	}
	return Handler{}, false
}

// RequireHandler is Handler, with an error that says why there is none.
func (f *Facts) RequireHandler(name string) (Handler, error) {
	if handler, known := f.Handler(name); known {
		return handler, nil
	}
	for _, fault := range f.HandlerFaults {
		if fault.Handler == name || fault.Default && name == "" {
			return Handler{}, errclass.Invalid.Errorf("runtime_handler: %s %s", fault.Problem, fault.Fix)
		}
	}
	var names []string
	for _, handler := range f.Handlers {
		names = append(names, fmt.Sprintf("%q", handler.Name))
	}
	return Handler{}, errclass.Invalid.Errorf("runtime_handler %.256q is not configured on this node (it has %s)", name, strings.Join(names, ", "))
}
