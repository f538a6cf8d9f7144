package convert

import (
	"fmt"

	"github.com/pelletier/go-toml/v2"
)

// The sections of config.toml that concern CRI. 2.x has moved most keys from the first to the next two.
const (
	criSection      = "io.containerd.grpc.v1.cri"
	runtimeSection  = "io.containerd.cri.v1.runtime"
	imagesSection   = "io.containerd.cri.v1.images"
	nriSection      = "io.containerd.nri.v1.nri"
	transferSection = "io.containerd.transfer.v1.local"
	verifierSection = "io.containerd.image-verifier.v1.bindir"
	// grpcSection has containerd's address in a file of version 4.
	grpcSection = "io.containerd.server.v1.grpc"
	// shortName is the plugin's name in a file of version 1.
	shortName = "cri"
)

func isPluginName(name string) bool { return name == criSection || name == shortName }

// plugin has the settings that criserver can carry, under the keys of both 1.x and 2.x.
type plugin struct {
	Containerd struct {
		DefaultRuntimeName string             `toml:"default_runtime_name"`
		Runtimes           map[string]runtime `toml:"runtimes"`
		DefaultRuntime     runtime            `toml:"default_runtime"`
		UntrustedRuntime   runtime            `toml:"untrusted_workload_runtime"`
		Snapshotter        string             `toml:"snapshotter"`
		DiscardLayers      bool               `toml:"discard_unpacked_layers"`
		NoPivot            bool               `toml:"no_pivot"`
	} `toml:"containerd"`
	SystemdCgroup bool `toml:"systemd_cgroup"`

	SELinux            bool     `toml:"enable_selinux"`
	DeviceOwnership    bool     `toml:"device_ownership_from_security_context"`
	CDISpecDirs        []string `toml:"cdi_spec_dirs"`
	IgnoreImageVolumes bool     `toml:"ignore_image_defined_volumes"`
	MaxLogLineSize     int64    `toml:"max_container_log_line_size"`

	CNI struct {
		BinDir       string   `toml:"bin_dir"`
		BinDirs      []string `toml:"bin_dirs"`
		ConfDir      string   `toml:"conf_dir"`
		ConfTemplate string   `toml:"conf_template"`
	} `toml:"cni"`
	UnprivilegedPorts bool `toml:"enable_unprivileged_ports"`
	UnprivilegedICMP  bool `toml:"enable_unprivileged_icmp"`

	Snapshotter      string            `toml:"snapshotter"`
	DiscardLayers    bool              `toml:"discard_unpacked_layers"`
	SandboxImage     string            `toml:"sandbox_image"`
	PinnedImages     map[string]string `toml:"pinned_images"`
	PullTimeout      string            `toml:"image_pull_progress_timeout"`
	Registry         registry          `toml:"registry"`
	RuntimePlatforms map[string]struct {
		Snapshotter string `toml:"snapshotter"`
	} `toml:"runtime_platforms"`

	StreamAddress string `toml:"stream_server_address"`
	StreamPort    string `toml:"stream_server_port"`
	StreamTLS     bool   `toml:"enable_tls_streaming"`

	NRI struct {
		Disable bool   `toml:"disable"`
		Socket  string `toml:"socket_path"`
	} `toml:"-"`
}

type runtime struct {
	Type                 string         `toml:"runtime_type"`
	Path                 string         `toml:"runtime_path"`
	Engine               string         `toml:"runtime_engine"`
	Root                 string         `toml:"runtime_root"`
	Snapshotter          string         `toml:"snapshotter"`
	Options              map[string]any `toml:"options"`
	PodAnnotations       []string       `toml:"pod_annotations"`
	ContainerAnnotations []string       `toml:"container_annotations"`
	NoHostDevices        bool           `toml:"privileged_without_host_devices"`
	AllDevicesAllowed    bool           `toml:"privileged_without_host_devices_all_devices_allowed"`
	CgroupWritable       bool           `toml:"cgroup_writable"`
	BaseRuntimeSpec      string         `toml:"base_runtime_spec"`
}

type registry struct {
	ConfigPath string `toml:"config_path"`
	Mirrors    map[string]struct {
		Endpoints []string `toml:"endpoint"`
	} `toml:"mirrors"`
	Configs map[string]struct {
		Auth login       `toml:"auth"`
		TLS  tlsSettings `toml:"tls"`
	} `toml:"configs"`
	Auths   map[string]login    `toml:"auths"`
	Headers map[string][]string `toml:"headers"`
}

type login struct {
	Username      string `toml:"username"`
	Password      string `toml:"password"`
	Auth          string `toml:"auth"`
	IdentityToken string `toml:"identitytoken"`
}

type tlsSettings struct {
	SkipVerify bool   `toml:"insecure_skip_verify"`
	CA         string `toml:"ca_file"`
	Cert       string `toml:"cert_file"`
	Key        string `toml:"key_file"`
}

// plugin decodes the effective settings over the defaults, which so stand in for a section that a dump leaves out.
func (s *pluginState) plugin() (*plugin, error) {
	var p plugin
	for _, from := range []document{s.defaults, s.effective} {
		for _, section := range []string{criSection, runtimeSection, imagesSection} {
			if err := decodeSection(from, section, &p); err != nil {
				return nil, err
			}
		}
		if err := decodeSection(from, nriSection, &p.NRI); err != nil {
			return nil, err
		}
	}
	return &p, nil
}

func decodeSection[T any](from document, section string, into *T) error {
	text, err := toml.Marshal(from.Plugins[section])
	if err == nil {
		err = toml.Unmarshal(text, into)
	}
	if err != nil {
		return fmt.Errorf("containerd's section plugins.%q: %w", section, err)
	}
	return nil
}
