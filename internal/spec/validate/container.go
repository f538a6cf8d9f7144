package validate

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

// mountOptions are the options that a bind mount can carry, and that no other field governs.
var mountOptions = []string{"noexec", "nodev", "nosuid", "noatime", "nodiratime", "relatime", "strictatime", "nosymfollow"}

// Container checks a container's configuration.
func Container(config *runtimeapi.ContainerConfig) error {
	switch {
	case config == nil:
		return invalid("config is required")
	case config.GetMetadata() == nil:
		return invalid("config.metadata is required")
	case config.GetImage().GetImage() == "":
		return invalid("config.image.image is required")
	}
	context := config.GetLinux().GetSecurityContext()
	return cmp.Or(
		name("metadata.name", config.GetMetadata().GetName()),
		linuxOnly("config.windows", config.GetWindows() != nil),
		text("command", config.GetCommand()...),
		text("args", config.GetArgs()...),
		Path("working_dir", config.GetWorkingDir()),
		logPath(config.GetLogPath()),
		each(config.GetEnvs(), variable),
		each(config.GetMounts(), mount),
		each(config.GetDevices(), hostDevice),
		security(context, context.GetRunAsUsername()),
		target(context.GetNamespaceOptions()),
		absolute("masked_paths", context.GetMaskedPaths()...),
		absolute("readonly_paths", context.GetReadonlyPaths()...),
		Limits("linux.resources", config.GetLinux().GetResources()),
		enum("stop_signal", config.GetStopSignal(), runtimeapi.Signal_name),
	)
}

// ContainerInPod checks that a container asks for nothing that its pod was not made for. It also logs
// what is odd about the container, since here the warning can name the pod.
func ContainerInPod(request *runtimeapi.CreateContainerRequest, pod *runtimeapi.PodSandboxConfig) error {
	warnOfContainer(request.GetConfig(), pod)
	own, pods := request.GetConfig().GetLinux().GetSecurityContext(), pod.GetLinux().GetSecurityContext()
	// kubelet makes a running pod privileged, in the request only, when it gains a privileged debug container.
	if own.GetPrivileged() && !pods.GetPrivileged() && !request.GetSandboxConfig().GetLinux().GetSecurityContext().GetPrivileged() {
		return invalid("privileged is set on the container, but not on its sandbox")
	}
	asked, made := own.GetNamespaceOptions(), pods.GetNamespaceOptions()
	if user := asked.GetUsernsOptions(); user != nil && (OwnUserNamespace(asked) || OwnUserNamespace(made)) &&
		!proto.Equal(user, made.GetUsernsOptions()) {
		return invalid("namespace_options.userns_options differs from the sandbox's")
	}
	return cmp.Or(
		shared("namespace_options.network", asked.GetNetwork(), made.GetNetwork()),
		shared("namespace_options.ipc", asked.GetIpc(), made.GetIpc()),
		Path("log_path, with the sandbox's log_directory,", filepath.Join(pod.GetLogDirectory(), request.GetConfig().GetLogPath())),
	)
}

func shared(field string, asked, made runtimeapi.NamespaceMode) error {
	if asked != runtimeapi.NamespaceMode_POD && asked != made {
		return invalid("%s is %s, but a container shares its sandbox's, which is %s", field, asked, made)
	}
	return nil
}

func each[T any](items []T, check func(T) error) error {
	for _, item := range items {
		if err := check(item); err != nil {
			return err
		}
	}
	return nil
}

func logPath(path string) error {
	if err := Path("log_path", path); err != nil {
		return err
	}
	if path != "" && (!filepath.IsLocal(path) || filepath.Clean(path) == ".") {
		return invalid("log_path %q is not a file inside the sandbox's log_directory", path)
	}
	return nil
}

func target(options *runtimeapi.NamespaceOption) error {
	if options.GetPid() == runtimeapi.NamespaceMode_TARGET && options.GetTargetId() == "" {
		return invalid("namespace_options.target_id is required when pid is TARGET")
	}
	return nil
}

// variable never quotes a value: it may be a secret.
func variable(env *runtimeapi.KeyValue) error {
	if env.GetKey() == "" || strings.ContainsAny(env.GetKey(), "=\x00") {
		return invalid("envs has a key that is empty, or holds = or a NUL byte")
	}
	if slices.Contains(env.GetValue(), 0) {
		return invalid("envs: the value of %.256s holds a NUL byte, which no process can be given (encode it, or mount it as a file)", env.GetKey())
	}
	return nil
}

func hostDevice(d *runtimeapi.Device) error {
	if backend.DeviceOf(d).Permissions == "" {
		return invalid("devices.permissions %.256q holds none of r, w and m", d.GetPermissions())
	}
	return cmp.Or(absolute("devices.host_path", d.GetHostPath()), Path("devices.container_path", d.GetContainerPath()))
}

func mount(m *runtimeapi.Mount) error {
	if m.GetContainerPath() == "" {
		return invalid("mounts.container_path is required")
	}
	if err := Path("mounts.container_path", m.GetContainerPath()); err != nil {
		return err
	}
	err := cmp.Or(
		Path("image_sub_path", m.GetImageSubPath()),
		enum("propagation", m.GetPropagation(), runtimeapi.MountPropagation_name),
		mountSource(m),
		mountFlags(m),
		mappings("uidMappings", m.GetUidMappings()),
		mappings("gidMappings", m.GetGidMappings()),
	)
	if err != nil {
		return fmt.Errorf("mount %s: %w", m.GetContainerPath(), err)
	}
	return nil
}

func mountSource(m *runtimeapi.Mount) error {
	isImage, subPath := m.GetImage().GetImage() != "", m.GetImageSubPath()
	switch {
	case !isImage && subPath != "":
		return invalid("image_sub_path is set without image")
	case !isImage:
		return absolute("host_path", m.GetHostPath())
	case m.GetHostPath() != "":
		return invalid("host_path and image are both set: choose one")
	case !m.GetReadonly():
		return invalid("readonly must be true for an image volume")
	case subPath != "" && !filepath.IsLocal(subPath):
		return invalid("image_sub_path %q is not a relative path inside the image", subPath)
	}
	return nil
}

func mountFlags(m *runtimeapi.Mount) error {
	switch {
	case filepath.Join("/", m.GetContainerPath()) == "/":
		return invalid("container_path cannot be the container's root")
	case m.GetRecursiveReadOnly() && !m.GetReadonly():
		return invalid("recursive_read_only needs readonly")
	case m.GetRecursiveReadOnly() && m.GetPropagation() != runtimeapi.MountPropagation_PROPAGATION_PRIVATE:
		return invalid("recursive_read_only needs private propagation")
	case (len(m.GetUidMappings()) == 0) != (len(m.GetGidMappings()) == 0):
		return invalid("uidMappings and gidMappings must be set together")
	}
	for _, option := range m.GetMountOptions() {
		if !slices.Contains(mountOptions, option) {
			return invalid("mount_options has %.256q, and may hold only %s", option, strings.Join(mountOptions, ", "))
		}
	}
	return nil
}
