// Package config reads the server's settings. A flag beats the files, a drop-in beats the main file, and that beats the defaults.
//
// Each setting is a pflag flag (flags.go). The file is a second way to set those flags: a key is a flag's
// name, and its value goes through the flag's own parser, so both accept and refuse the same values.
package config

import (
	"time"

	"github.com/criserver/criserver/internal/backend"
)

// The backends.
const (
	Docker     = "docker"
	Containerd = "containerd"
)

// The pause modes.
const (
	PauseAuto    = "auto"
	PauseAlways  = "always"
	PauseMinimal = "minimal"
)

// The SELinux modes.
const (
	SELinuxAuto = "auto"
	SELinuxOn   = "on"
	SELinuxOff  = "off"
)

// The log formats.
const (
	Text = "text"
	JSON = "json"
)

// DefaultFile is read, if it exists, when no file is named.
const DefaultFile = "/etc/criserver/config.yaml"

const (
	defaultStreamingAddress = "127.0.0.1:0"
	minSpoolSize            = 1 << 20
	minRangeSize            = 64 << 10
	maxRangeSize            = 1 << 30
	// maxAtOnce bounds the connections and the unpacks of pulls.
	maxAtOnce      = 1024
	minLogLineSize = 1 << 10
	// defaultCNITimeout is kubelet's deadline for RunPodSandbox, so no plugin is killed while kubelet still waits for it.
	defaultCNITimeout = 4 * time.Minute
	// defaultPauseImage is the one that kubeadm 1.37 preloads (PauseVersion in cmd/kubeadm/app/constants).
	defaultPauseImage = "registry.k8s.io/pause:3.10.2"
	formerPauseImage  = "registry.k8s.io/pause:3.10"
)

// Config is the effective configuration. It holds no secret, only the paths of files that do.
type Config struct {
	Backend       string
	Endpoint      string
	RootDirectory string
	RunDirectory  string
	CgroupDriver  string

	DockerEndpoint  string
	DockerSpoolSize int64

	AdoptPods          bool
	CRIDockerdEndpoint string
	CRIDockerdRoot     string

	ContainerdEndpoint    string
	ContainerdNamespace   string
	ContainerdSnapshotter string
	ContainerdHostsDirs   []string
	VolatileLayers        bool
	NRISocket             string

	RuntimeHandlers       map[string]Handler
	DefaultRuntimeHandler string

	CNIBinDirs  []string
	CNIConfDir  string
	CNICacheDir string
	CNITimeout  time.Duration
	PodCIDRs    []string
	// CNIConfTemplate is the path of a Go template.
	CNIConfTemplate   string
	UnprivilegedPorts bool
	UnprivilegedPing  bool

	PauseImage string
	// FormerPauseImage serves on a node that has it and lacks PauseImage. It is empty if the operator named an image.
	FormerPauseImage       string
	Pause                  string
	PrimeCgroupLock        bool
	CreateMissingHostPaths bool
	CreateHostPathsUnder   []string
	AllowOtherCRIPods      bool
	CDISpecDirs            []string

	// DefaultUlimits have the form name=soft:hard. Rlimits decodes them.
	DefaultUlimits                     []string
	DeviceOwnershipFromSecurityContext bool
	SELinux                            string
	IgnoreImageVolumes                 bool
	// MaxLogLineSize is zero for no limit.
	MaxLogLineSize int64

	PullProgressDeadline time.Duration
	// CredentialsFile is for the pause image, and GlobalCredentialsFile for any image.
	CredentialsFile       string
	GlobalCredentialsFile string
	// PinnedImages are image names, or prefixes that end in *.
	PinnedImages          []string
	DiscardUnpackedLayers bool
	Pulls                 backend.PullLimits

	StreamingAddress string
	MetricsAddress   string
	Pprof            bool
	TracingEndpoint  string
	// DiskUsageBudget is a share of one core.
	DiskUsageBudget float64
	LogLevel        string
	LogFormat       string

	// Warnings name the settings that were given but have no effect.
	Warnings []string
}

// Default returns the configuration of a server with no file and no flags.
func Default() *Config {
	return &Config{
		Backend:              Docker,
		Endpoint:             "unix:///run/criserver/criserver.sock",
		RootDirectory:        "/var/lib/criserver",
		RunDirectory:         "/run/criserver",
		DockerEndpoint:       "unix:///var/run/docker.sock",
		DockerSpoolSize:      64 << 20,
		CRIDockerdEndpoint:   "unix:///var/run/cri-dockerd.sock",
		CRIDockerdRoot:       "/var/lib/cri-dockerd",
		ContainerdEndpoint:   "unix:///run/containerd/containerd.sock",
		ContainerdNamespace:  "k8s.io",
		ContainerdHostsDirs:  []string{"/etc/containerd/certs.d"},
		VolatileLayers:       true,
		UnprivilegedPorts:    true,
		UnprivilegedPing:     true,
		SELinux:              SELinuxAuto,
		MaxLogLineSize:       16 << 10,
		CNIBinDirs:           []string{"/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"},
		CNIConfDir:           "/etc/cni/net.d",
		CNICacheDir:          "/var/lib/cni/cache",
		CNITimeout:           defaultCNITimeout,
		PauseImage:           defaultPauseImage,
		FormerPauseImage:     formerPauseImage,
		Pause:                PauseAuto,
		PrimeCgroupLock:      true,
		CreateHostPathsUnder: addOnTrees(),
		CDISpecDirs:          []string{"/etc/cdi", "/var/run/cdi"},
		PullProgressDeadline: time.Minute,
		Pulls:                backend.DefaultPullLimits(),
		StreamingAddress:     defaultStreamingAddress,
		DiskUsageBudget:      0.02,
		LogLevel:             "info",
		LogFormat:            Text,
	}
}

// addOnTrees returns the trees with the directories that Flannel, Calico, Multus, Istio's CNI and kube-proxy
// mount with no hostPath type. kubelet does not make those, and a new or rebooted node lacks them.
func addOnTrees() []string {
	return []string{"/run", "/var/run", "/var/log", "/etc/cni", "/opt/cni", "/var/lib/cni", "/var/lib/calico", "/lib/modules"}
}
