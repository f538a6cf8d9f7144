package backend

import (
	"syscall"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Pod is what a backend needs to know of the pod that a container joins.
type Pod struct {
	Key string
	// ID is the CRI ID: Key where the backend joins by path, else the pause container's ID, and empty until that exists.
	ID     string
	Config *runtimeapi.PodSandboxConfig
	// Handler has the runtime that the pod started with. An empty one is the backend's usual.
	Handler Handler
	// RuntimeAssumed is set for a pod of a release that did not record its runtime. The runtime of its
	// other containers, if it has any, then beats Handler's.
	RuntimeAssumed bool
	// CgroupDriver is Cgroupfs or Systemd.
	CgroupDriver string
	// CgroupParent is in the driver's form, a path or a slice's name, or empty for the backend's default.
	CgroupParent string
	// Hostname is the name that the pod's processes see.
	Hostname string
	// Namespaces are pinned before any container that joins them is created.
	Namespaces Namespaces
	// PauseID is empty where the pod has no pause container.
	PauseID string
}

// Namespaces are the paths of pinned namespaces. An empty path means the host's.
type Namespaces struct{ Net, IPC, UTS, User string }

// Process holds what the core resolved for a pause container or a workload. It replaces the CRI
// fields that it was resolved from.
type Process struct {
	Ref Ref
	Pod *Pod
	// Image is present in the store.
	Image *Image
	// Labels are the request's labels and ours.
	Labels map[string]string
	// Annotations are those that the handler passes on to the runtime. The backend's own beat them.
	Annotations map[string]string
	// Args, Env (NAME=value, each name once) and WorkingDir are merged with the image's.
	Args       []string
	Env        []string
	WorkingDir string
	// User has every group, the primary one included.
	User *runtimeapi.LinuxContainerUser
	// Resources is never nil, and holds only what this node can apply. Zero means unset.
	Resources *runtimeapi.LinuxContainerResources
	// Rlimits also hold for the commands that are run in the container. A limit that is not listed is the daemon's.
	Rlimits  []specs.POSIXRlimit
	Security Security
}

// Security is the confinement that the core resolved.
type Security struct {
	// Capabilities is the whole set, as CAP_ names that this node can grant. Ambient is a subset.
	Capabilities []string
	Ambient      []string
	Seccomp      Profile
	// AppArmor is unconfined on a node without it.
	AppArmor Profile
	// ProcessLabel and MountLabel are empty without SELinux, and for a privileged container.
	ProcessLabel string
	MountLabel   string
}

// Profile is a seccomp or AppArmor profile.
type Profile struct {
	Type runtimeapi.SecurityProfile_ProfileType
	// Localhost is a seccomp profile's JSON text, or a loaded AppArmor profile's name.
	Localhost string
}

// Pause is the request for a pause container. It has a read-only root and no log, and gains no
// privileges. It makes the pod's PID namespace, unless the pod uses the node's. The core sets sysctls
// and writes the pod's files.
type Pause struct {
	Process
	// Mounts are the pod's files and /dev/shm, for a runtime that takes them from its sandbox.
	Mounts []*runtimeapi.Mount
	// Sysctls are the pod's own and the node's defaults, for a sandboxed runtime to set in its own kernel.
	Sysctls map[string]string
}

// Container is the request for a workload container. From Config a backend itself honours tty, stdin,
// stdin_once, devices, CDI devices (in annotations too), privileged, readonly_rootfs, no_new_privs, and the
// masked and read-only paths. Network, IPC and user namespaces are always the pod's.
type Container struct {
	Process
	Config *runtimeapi.ContainerConfig
	// Mounts replace Config.Mounts. They are valid, have distinct destinations, come parents first,
	// and include the pod's files. A host path exists, holds no link, and suits its propagation. An
	// image volume has the image's ID in Image.Image; its sub-path is local, but may not exist.
	Mounts []*runtimeapi.Mount
	Layout Layout
	// PIDMode is where the PID namespace comes from. For POD and TARGET, JoinID and JoinPID name
	// the running container whose namespace is joined.
	PIDMode    runtimeapi.NamespaceMode
	JoinID     string
	JoinPID    int
	StopSignal syscall.Signal
	// DeviceUID and DeviceGID own the nodes of Config.Devices. Zero keeps the one that the host's node has.
	DeviceUID, DeviceGID uint32
}

// Layout is what the links in a container's image mean for its mounts.
type Layout struct {
	// Moved maps a path, as it was asked for, to where it leads. The core has applied it to Container.Mounts.
	Moved map[string]string
	// Volumes replace the VOLUMEs in the image's configuration.
	Volumes []Volume
}

// Volume is one of an image's VOLUMEs. Unless a mount takes its place, it gets storage of its own,
// which starts with the image's files and goes with the container.
type Volume struct {
	// Declared is the image's spelling, made absolute and clean. Path is where it leads, and two may lead to one place.
	Declared, Path string
	// Mount, if set, is the destination of the mount that must show at Path. If that lies above Path,
	// it is a writable host directory that holds a directory there.
	Mount string
}
