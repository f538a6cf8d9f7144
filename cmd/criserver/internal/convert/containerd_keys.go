package convert

// A pluginKey says what becomes of one key of the plugin, or of several that share their fate.
type pluginKey struct {
	// names are paths within a section, set apart by spaces. A * stands for any one key, and a name covers all below it.
	// RUNTIME stands for any runtime's table. The sections of NRI and the transfer service count as tables of those names.
	names string
	// reason says why there is no equivalent. It is empty for a key that is carried over, or that asks for nothing.
	reason string
	// onDocker is the reason for a key that is carried over only to the containerd backend.
	onDocker string
	// same are values, besides the plugin's default, that ask for what criserver does anyway.
	same []string
}

const (
	inDaemonRuntimes = `set it under "runtimes" in Docker's daemon.json`
	inDaemonMirrors  = `set "registry-mirrors" and "insecure-registries" in Docker's daemon.json, and put certificates in /etc/docker/certs.d`
	inDaemonStorage  = `set "storage-driver" in Docker's daemon.json`
)

// pluginKeys are those of containerd 1.6 to 2.4. The first that fits a key counts. docs/migration-settings.md has the same list.
var pluginKeys = []pluginKey{
	// Runtimes
	{names: "containerd.default_runtime_name", onDocker: `set "default-runtime" in Docker's daemon.json`},
	{names: "RUNTIME.runtime_type RUNTIME.runtime_path", same: []string{""}, onDocker: inDaemonRuntimes},
	{names: "RUNTIME.options.SystemdCgroup", onDocker: `set "exec-opts": ["native.cgroupdriver=systemd"] in Docker's daemon.json`},
	{names: "RUNTIME.options", onDocker: inDaemonRuntimes},
	{names: "RUNTIME.runtime_engine RUNTIME.runtime_root containerd.no_pivot systemd_cgroup", onDocker: inDaemonRuntimes},
	{names: "RUNTIME.snapshotter", onDocker: inDaemonStorage},
	{names: "RUNTIME.pod_annotations RUNTIME.container_annotations"},
	{names: "RUNTIME.privileged_without_host_devices RUNTIME.privileged_without_host_devices_all_devices_allowed"},
	{names: "RUNTIME.cgroup_writable"},
	{names: "RUNTIME.base_runtime_spec", onDocker: "Docker has no base spec; for rlimits, set default-ulimits"},
	{names: "RUNTIME.cni_conf_dir RUNTIME.cni_max_conf_num", reason: "all handlers share one pod network; use a plugin such as Multus to choose by pod"},
	{names: "RUNTIME.sandboxer RUNTIME.sandbox_mode RUNTIME.disable_pause_image_pull", same: []string{"", "podsandbox"},
		reason: "a sandbox is always a pause container, and a shim's own sandbox API is not used"},
	{names: "RUNTIME.io_type", same: []string{"fifo"}, reason: "output goes to files or FIFOs, and never through the streaming API"},
	{names: "containerd.ignore_blockio_not_enabled_errors containerd.ignore_rdt_not_enabled_errors",
		reason: "annotations that name a block I/O or RDT class are not read"},

	// Containers
	{names: "enable_selinux", onDocker: `set "selinux-enabled" in Docker's daemon.json`},
	{names: "selinux_category_range", reason: "all 1024 categories are used"},
	{names: "disable_apparmor", reason: "AppArmor is used where the kernel has it on"},
	{names: "unset_seccomp_profile", same: []string{"unconfined"}, reason: "a container with no profile is unconfined; set kubelet's seccompDefault"},
	{names: "device_ownership_from_security_context"},
	{names: "cdi_spec_dirs"},
	{names: "enable_cdi", same: []string{"true"}, reason: "CDI is always on"},
	{names: "ignore_image_defined_volumes", onDocker: "Docker has no way to leave an image's volumes out"},
	{names: "max_container_log_line_size"},
	{names: "restrict_oom_score_adj", reason: "it is not needed: a score is raised to criserver's own where that lacks the right to go lower"},
	{names: "tolerate_missing_hugetlb_controller disable_hugetlb_controller",
		reason: "huge-page limits are applied, and without the controller all but zero are refused"},
	{names: "disable_cgroup", reason: "limits would not hold"},
	{names: "disable_proc_mount", reason: "it is for Kubernetes 1.11 and older"},
	{names: "drain_exec_sync_io_timeout", reason: "the wait for a command's background children is two seconds"},
	{names: "enable_criu", same: []string{"false"}, reason: "there are no checkpoints"},
	{names: "stats_collect_period stats_retention_period", reason: "figures are read when asked for, and disk-usage-budget paces the measuring of layers"},
	{names: "ignore_deprecation_warnings", reason: "containerd's warnings are not reported as a condition"},

	// Network
	{names: "cni.bin_dir cni.bin_dirs"},
	{names: "cni.conf_dir"},
	{names: "cni.conf_template"},
	{names: "cni.max_conf_num cni.setup_serially", reason: "the first file is the pod network; use a plugin such as Multus for more"},
	{names: "cni.ip_pref", same: []string{"cni"}, reason: "addresses keep the CNI result's order, and kubelet puts the node's primary family first"},
	{names: "cni.use_internal_loopback", reason: "it is not needed: criserver always brings lo up itself"},
	{names: "enable_unprivileged_ports enable_unprivileged_icmp"},
	{names: "netns_mounts_under_state_dir", reason: "network namespaces are in /var/run/netns, where CNI plugins that run in pods look"},

	// Images
	{names: "snapshotter containerd.snapshotter runtime_platforms.*.snapshotter", onDocker: inDaemonStorage},
	{names: "runtime_platforms.*.platform", reason: "images are always for the node's platform"},
	{names: "sandbox_image pinned_images"},
	{names: "discard_unpacked_layers containerd.discard_unpacked_layers",
		onDocker: "Docker's classic image store always drops compressed layers, and its containerd store never does"},
	{names: "image_pull_progress_timeout"},
	{names: "registry.config_path", onDocker: inDaemonMirrors},
	{names: "registry.mirrors.*.endpoint", onDocker: inDaemonMirrors},
	{names: "registry.configs.*.tls", onDocker: inDaemonMirrors},
	{names: "registry.headers", onDocker: "dockerd pulls the images, and sends its own headers"},
	{names: "registry.auths registry.configs.*.auth"},
	{names: "max_concurrent_downloads concurrent_layer_fetch_buffer",
		reason:   "these hold for one pull, and criserver's max-concurrent-downloads and download-range-size for the whole node",
		onDocker: `set "max-concurrent-downloads" in Docker's daemon.json`},
	{names: "use_local_image_pull", same: []string{"true"}, reason: "criserver never pulls through the transfer service"},
	{names: "transfer.unpack_config"},
	{names: "transfer", reason: "criserver never pulls through the transfer service"},
	{names: "image_pull_with_sync_fs", onDocker: "dockerd unpacks the images"},
	{names: "disable_snapshot_annotations containerd.disable_snapshot_annotations",
		same: []string{"false"}, reason: "every snapshotter but overlayfs gets the annotations"},
	{names: "image_decryption.key_model", same: []string{""}, reason: "encrypted images are not supported"},

	// Server
	{names: "stream_server_address stream_server_port"},
	{names: "stream_idle_timeout", reason: "an idle stream is closed after four hours"},
	{names: "enable_tls_streaming x509_key_pair_streaming", reason: "streams have no TLS, since only kubelet connects, on loopback"},
	{names: "disable_tcp_service", reason: "CRI is never served over TCP"},

	// NRI
	{names: "nri.disable"},
	{names: "nri.socket_path", onDocker: "NRI needs the containerd backend"},
	{names: "nri.plugin_path nri.plugin_config_path", reason: "the directories are /opt/nri/plugins and /etc/nri/conf.d"},
	{names: "nri.plugin_registration_timeout nri.plugin_request_timeout", reason: "a plugin has 5 s to register, and 10 s to answer"},
	{names: "nri.disable_connections", reason: "with NRI on, any process of root's may connect"},
	{names: "nri.default_validator", reason: "no adjustment is forbidden, and no plugin is required"},
}
