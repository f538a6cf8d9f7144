package validate

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"unicode"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// maxHostnameBytes is the kernel's limit.
const maxHostnameBytes = 64

// Pod checks a sandbox's configuration.
func Pod(config *runtimeapi.PodSandboxConfig) error {
	metadata, linux := config.GetMetadata(), config.GetLinux()
	switch {
	case config == nil:
		return invalid("config is required")
	case metadata == nil:
		return invalid("config.metadata is required")
	}
	return cmp.Or(
		name("metadata.name", metadata.GetName()),
		name("metadata.namespace", metadata.GetNamespace()),
		name("metadata.uid", metadata.GetUid()),
		linuxOnly("config.windows", config.GetWindows() != nil),
		hostname(config.GetHostname()),
		LogDirectory(config),
		cgroupParent(linux.GetCgroupParent()),
		ports(config.GetPortMappings()),
		security(linux.GetSecurityContext(), ""),
		podNamespaces(linux.GetSecurityContext().GetNamespaceOptions()),
		Resources("linux.resources", linux.GetResources()),
		Resources("linux.overhead", linux.GetOverhead()),
	)
}

// LogDirectory checks a sandbox's log directory.
func LogDirectory(config *runtimeapi.PodSandboxConfig) error {
	return optionalAbsolute("log_directory", config.GetLogDirectory())
}

// OwnUserNamespace reports whether the options ask for a user namespace. Absent options mean the node's.
func OwnUserNamespace(options *runtimeapi.NamespaceOption) bool {
	user := options.GetUsernsOptions()
	return user != nil && user.GetMode() == runtimeapi.NamespaceMode_POD
}

func podNamespaces(options *runtimeapi.NamespaceOption) error {
	const node = runtimeapi.NamespaceMode_NODE
	if OwnUserNamespace(options) && (options.GetPid() == node || options.GetIpc() == node) {
		return invalid("namespace_options.userns_options cannot be POD while pid or ipc is NODE")
	}
	return untargeted("a sandbox's namespace_options.pid", options.GetPid())
}

func cgroupParent(path string) error {
	if err := Path("linux.cgroup_parent", path); err != nil {
		return err
	}
	if slices.Contains(strings.Split(path, "/"), "..") {
		return invalid("linux.cgroup_parent %q leads out of the cgroup tree", path)
	}
	return nil
}

func hostname(value string) error {
	if len(value) > maxHostnameBytes {
		return invalid("hostname is %d bytes long, and the kernel's limit is %d", len(value), maxHostnameBytes)
	}
	if strings.ContainsFunc(value, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) }) {
		return invalid("hostname %q holds a space or a control character", value)
	}
	return nil
}

func ports(mappings []*runtimeapi.PortMapping) error {
	for _, port := range mappings {
		if err := enum("port_mappings.protocol", port.GetProtocol(), runtimeapi.Protocol_name); err != nil {
			return err
		}
		if port.GetHostPort() < 0 || port.GetHostPort() > math.MaxUint16 {
			return invalid("port_mappings.host_port %d is outside 0 to 65535", port.GetHostPort())
		}
		if port.GetHostPort() != 0 || port.GetContainerPort() != 0 {
			if err := Port("port_mappings.container_port", port.GetContainerPort()); err != nil {
				return err
			}
		}
	}
	return nil
}

// Port checks a port number.
func Port(field string, port int32) error {
	if port < 1 || port > math.MaxUint16 {
		return invalid("%s %d is outside 1 to 65535", field, port)
	}
	return nil
}
