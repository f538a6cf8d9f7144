// Package config reads the server's settings. A flag beats the file, and the file beats the defaults.
package config

import "time"

// The backends.
const (
	Docker     = "docker"
	Containerd = "containerd"
)

// The pause modes.
const (
	PauseAuto   = "auto"
	PauseAlways = "always"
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
	// defaultCNITimeout is kubelet's deadline for RunPodSandbox, so no plugin is killed while kubelet still waits for it.
	defaultCNITimeout = 4 * time.Minute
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

	ContainerdEndpoint    string
	ContainerdNamespace   string
	ContainerdSnapshotter string
	ContainerdHostsDirs   []string
	RuntimeHandlers       map[string]Handler
	NRISocket             string

	CNIBinDirs  []string
	CNIConfDir  string
	CNICacheDir string
	CNITimeout  time.Duration
	PodCIDRs    []string

	PauseImage             string
	Pause                  string
	CreateMissingHostPaths bool
	CreateHostPathsUnder   []string
	AllowOtherCRIPods      bool
	CDISpecDirs            []string

	PullProgressDeadline time.Duration
	CredentialsFile      string

	StreamingAddress string
	MetricsAddress   string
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
		ContainerdEndpoint:   "unix:///run/containerd/containerd.sock",
		ContainerdNamespace:  "k8s.io",
		ContainerdHostsDirs:  []string{"/etc/containerd/certs.d"},
		CNIBinDirs:           []string{"/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"},
		CNIConfDir:           "/etc/cni/net.d",
		CNICacheDir:          "/var/lib/cni/cache",
		CNITimeout:           defaultCNITimeout,
		PauseImage:           "registry.k8s.io/pause:3.10",
		Pause:                PauseAuto,
		CreateHostPathsUnder: addOnTrees(),
		CDISpecDirs:          []string{"/etc/cdi", "/var/run/cdi"},
		PullProgressDeadline: time.Minute,
		StreamingAddress:     defaultStreamingAddress,
		DiskUsageBudget:      0.02,
		LogLevel:             "info",
		LogFormat:            Text,
	}
}

// addOnTrees hold the directories that Flannel, Calico, Multus, Istio's CNI and kube-proxy mount with no
// hostPath type. kubelet does not make those, and a new or rebooted node lacks them.
func addOnTrees() []string {
	return []string{"/run", "/var/run", "/var/log", "/etc/cni", "/opt/cni", "/var/lib/cni", "/var/lib/calico", "/lib/modules"}
}

// A setting is both a flag and a key of the file.
type setting struct {
	name  string
	value value
	// only names the one backend that uses the setting, if the other does not.
	only  string
	usage string
}

// settings lists every setting, bound to c, in the order that `criserver config` prints them.
func (c *Config) settings() []setting {
	return []setting{
		{"backend", choice(&c.Backend, Docker, Containerd), "", "daemon that runs the containers: docker or containerd"},
		{"container-runtime-endpoint", text(&c.Endpoint, "socket", parseListenEndpoint), "", "socket to serve CRI on, or fd:// for only the sockets that systemd passes"},
		{"root-directory", path(&c.RootDirectory), "", "directory for state that outlives a reboot"},
		{"run-directory", path(&c.RunDirectory), "", "directory for pinned namespaces and other state that a reboot clears"},
		{"cgroup-driver", choice(&c.CgroupDriver, "", "systemd", "cgroupfs"), "", "systemd or cgroupfs (default: Docker's own; on containerd, systemd where systemd runs)"},

		{"docker-endpoint", text(&c.DockerEndpoint, "socket", parseSocket), Docker, "Docker's local socket; DOCKER_HOST replaces the default"},
		{"docker-log-spool-size", size(&c.DockerSpoolSize, minSpoolSize), Docker, "output that Docker keeps for each container while criserver is down"},

		{"containerd-endpoint", text(&c.ContainerdEndpoint, "socket", parseSocket), Containerd, "containerd's socket"},
		{"containerd-namespace", text(&c.ContainerdNamespace, "name", parseNamespace), Containerd, "containerd namespace for images and containers"},
		{"containerd-snapshotter", text(&c.ContainerdSnapshotter, "name", parseOptionalName), Containerd, "snapshotter for images and writable layers (default: overlayfs)"},
		{"containerd-hosts-dir", paths(&c.ContainerdHostsDirs), Containerd, "directories of registry hosts.toml files"},
		{"runtime-handlers", &handlers{target: &c.RuntimeHandlers}, Containerd, "handlers for RuntimeClass, as NAME=BINARY or NAME=TYPE"},
		{"nri-socket", optionalPath(&c.NRISocket), Containerd, "socket for NRI plugins (default: NRI is off)"},

		{"cni-bin-dir", paths(&c.CNIBinDirs), "", "directories searched, in order, for CNI plugins"},
		{"cni-conf-dir", path(&c.CNIConfDir), "", "directory of CNI configuration files"},
		{"cni-cache-dir", path(&c.CNICacheDir), "", "directory for cached CNI results"},
		{"cni-timeout", duration(&c.CNITimeout), "", "time allowed to set up or tear down a pod's network"},
		{"pod-cidr", &list{target: &c.PodCIDRs, kind: "cidrs", parse: parseCIDR}, "", "pod address ranges, for a kubelet with no API server to give it any"},

		{"pod-infra-container-image", text(&c.PauseImage, "image", parseImage), "", "image of the pause container"},
		{"pause", choice(&c.Pause, PauseAuto, PauseAlways), "", "auto gives a pod a pause container only where it needs one; always gives every pod one"},
		{"create-missing-host-paths", boolean(&c.CreateMissingHostPaths), "", "create a mount's missing host path as a directory wherever it is, instead of refusing it"},
		{"create-host-paths-under", paths(&c.CreateHostPathsUnder), "", "trees in which a mount's missing host path is created as a directory; empty is none"},
		{"allow-other-cri-pods", boolean(&c.AllowOtherCRIPods), "", "be ready even while another CRI server has pods on the daemon"},
		{"cdi-spec-dirs", paths(&c.CDISpecDirs), "", "directories of CDI device specs"},

		{"image-pull-progress-deadline", duration(&c.PullProgressDeadline), "", "a pull fails after this long with no progress"},
		{"image-credentials-file", optionalPath(&c.CredentialsFile), "", "Docker-style config.json with the login for the pause image"},

		{"streaming-bind-addr", text(&c.StreamingAddress, "address", parseStreamingAddress), "", "address for exec, attach and port-forward; port 0 is any free port"},
		{"metrics-bind-addr", text(&c.MetricsAddress, "address", parseMetricsAddress), "", "address for /metrics, /healthz, /readyz and /configz (default: off)"},
		{"disk-usage-budget", share(&c.DiskUsageBudget), "", "share of one core that measuring writable layers may use"},
		{"log-level", choice(&c.LogLevel, "trace", "debug", "info", "warn", "warning", "error", "fatal", "panic"), "", "trace, debug, info, warn or error"},
		{"log-format", choice(&c.LogFormat, Text, JSON), "", "text or json"},
	}
}
