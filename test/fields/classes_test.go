package fields

// class lists a message's fields, separated by spaces, by what the server does with them.
type class struct {
	// honoured fields take effect, or are refused by name where the daemon or the kernel cannot apply them.
	honoured string
	// refused fields fail the request everywhere, whatever they hold.
	refused string
	// informational fields change nothing that runs. docs/cri-support.md says why.
	informational string
}

// classes covers the requests, and every message that an honoured field leads to.
var classes = map[string]class{
	"VersionRequest":             {informational: "version"},
	"StatusRequest":              {honoured: "verbose"},
	"UpdateRuntimeConfigRequest": {honoured: "runtime_config"},
	"RuntimeConfig":              {honoured: "network_config"},
	"NetworkConfig":              {honoured: "pod_cidr"},

	"RunPodSandboxRequest":             {honoured: "config runtime_handler"},
	"StopPodSandboxRequest":            {honoured: "pod_sandbox_id"},
	"RemovePodSandboxRequest":          {honoured: "pod_sandbox_id"},
	"PodSandboxStatusRequest":          {honoured: "pod_sandbox_id verbose"},
	"UpdatePodSandboxResourcesRequest": {honoured: "pod_sandbox_id", informational: "overhead resources"},
	"PodSandboxConfig":                 {honoured: "metadata hostname log_directory dns_config port_mappings labels annotations linux", refused: "windows"},
	"PodSandboxMetadata":               {honoured: "name uid namespace attempt"},
	"DNSConfig":                        {honoured: "servers searches options"},
	"PortMapping":                      {honoured: "protocol container_port host_port host_ip"},
	"LinuxPodSandboxConfig":            {honoured: "cgroup_parent security_context sysctls", informational: "overhead resources"},
	"LinuxSandboxSecurityContext": {
		honoured: `namespace_options selinux_options run_as_user run_as_group supplemental_groups supplemental_groups_policy
			privileged seccomp apparmor seccomp_profile_path`,
		informational: "readonly_rootfs",
	},

	"CreateContainerRequest":          {honoured: "pod_sandbox_id config", informational: "sandbox_config"},
	"StartContainerRequest":           {honoured: "container_id"},
	"StopContainerRequest":            {honoured: "container_id timeout"},
	"RemoveContainerRequest":          {honoured: "container_id"},
	"ContainerStatusRequest":          {honoured: "container_id verbose"},
	"ReopenContainerLogRequest":       {honoured: "container_id"},
	"UpdateContainerResourcesRequest": {honoured: "container_id linux", refused: "windows", informational: "annotations"},
	"ContainerConfig": {
		honoured: `metadata image command args working_dir envs mounts devices labels annotations log_path stdin stdin_once tty
			linux CDI_devices stop_signal`,
		refused: "windows",
	},
	"ContainerMetadata": {honoured: "name attempt"},
	"KeyValue":          {honoured: "key value"},
	"Device":            {honoured: "container_path host_path permissions"},
	"CDIDevice":         {honoured: "name"},
	"Mount": {
		honoured: `container_path host_path readonly selinux_relabel propagation uidMappings gidMappings recursive_read_only
			image image_sub_path mount_options`,
	},
	"LinuxContainerConfig": {honoured: "resources security_context"},
	"LinuxContainerResources": {
		honoured: `cpu_period cpu_quota cpu_shares memory_limit_in_bytes memory_swap_limit_in_bytes oom_score_adj cpuset_cpus
			cpuset_mems hugepage_limits unified`,
	},
	"HugepageLimit": {honoured: "page_size limit"},
	"LinuxContainerSecurityContext": {
		honoured: `capabilities privileged namespace_options selinux_options run_as_user run_as_group run_as_username
			readonly_rootfs supplemental_groups supplemental_groups_policy no_new_privs masked_paths readonly_paths seccomp
			apparmor apparmor_profile seccomp_profile_path`,
	},
	"Capability":      {honoured: "add_capabilities drop_capabilities add_ambient_capabilities"},
	"SecurityProfile": {honoured: "profile_type localhost_ref"},
	"SELinuxOption":   {honoured: "user role type level"},
	"NamespaceOption": {honoured: "network pid ipc target_id userns_options"},
	"UserNamespace":   {honoured: "mode uids gids"},
	"IDMapping":       {honoured: "host_id container_id length"},
	"Int64Value":      {honoured: "value"},

	"ExecSyncRequest":    {honoured: "container_id cmd timeout"},
	"ExecRequest":        {honoured: "container_id cmd tty stdin stdout stderr"},
	"AttachRequest":      {honoured: "container_id tty stdin stdout stderr"},
	"PortForwardRequest": {honoured: "pod_sandbox_id port"},

	"ListPodSandboxRequest":        {honoured: "filter"},
	"StreamPodSandboxesRequest":    {honoured: "filter"},
	"PodSandboxFilter":             {honoured: "id state label_selector"},
	"PodSandboxStateValue":         {honoured: "state"},
	"ListContainersRequest":        {honoured: "filter"},
	"StreamContainersRequest":      {honoured: "filter"},
	"ContainerFilter":              {honoured: "id state pod_sandbox_id label_selector"},
	"ContainerStateValue":          {honoured: "state"},
	"ContainerStatsRequest":        {honoured: "container_id"},
	"ListContainerStatsRequest":    {honoured: "filter"},
	"StreamContainerStatsRequest":  {honoured: "filter"},
	"ContainerStatsFilter":         {honoured: "id pod_sandbox_id label_selector"},
	"PodSandboxStatsRequest":       {honoured: "pod_sandbox_id"},
	"ListPodSandboxStatsRequest":   {honoured: "filter"},
	"StreamPodSandboxStatsRequest": {honoured: "filter"},
	"PodSandboxStatsFilter":        {honoured: "id label_selector"},

	"ListImagesRequest":   {honoured: "filter"},
	"StreamImagesRequest": {honoured: "filter"},
	"ImageFilter":         {honoured: "image"},
	"ImageStatusRequest":  {honoured: "image verbose"},
	"PullImageRequest":    {honoured: "image auth", informational: "sandbox_config"},
	"RemoveImageRequest":  {honoured: "image"},
	"ImageSpec":           {honoured: "image runtime_handler", informational: "annotations user_specified_image image_ref"},
	"AuthConfig":          {honoured: "username password auth server_address identity_token registry_token"},

	"CheckpointContainerRequest": {refused: "container_id location timeout"},
	"CheckpointPodRequest":       {refused: "pod_sandbox_id output_path container_ids options"},
	"RestorePodRequest":          {refused: "checkpoint_path config runtime_handler options container_configs"},
}

// enumSizes is how many values of each enum the server handles. Validation accepts all that cri-api knows.
var enumSizes = map[string]int{
	"ContainerState": 4, "MountPropagation": 3, "NamespaceMode": 4, "PodSandboxState": 2, "ProfileType": 3, "Protocol": 3,
	"Signal": 66, "SupplementalGroupsPolicy": 2,
}
