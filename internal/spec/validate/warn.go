package validate

import (
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/sirupsen/logrus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/spec/confine"
)

// warnOfContainer logs what will run, but perhaps not as its author meant. It never quotes a variable's value.
func warnOfContainer(config *runtimeapi.ContainerConfig, pod *runtimeapi.PodSandboxConfig) {
	log := logrus.WithFields(logrus.Fields{
		"pod": pod.GetMetadata().GetName(), "namespace": pod.GetMetadata().GetNamespace(), "container": config.GetMetadata().GetName(),
	})
	for _, env := range config.GetEnvs() {
		if !utf8.Valid(env.GetValue()) {
			log.Warnf("The value of %.256s is not UTF-8, so the process gets U+FFFD for each stray byte (encode it, or mount it as a file)", env.GetKey())
		}
	}
	if dir := config.GetWorkingDir(); dir != "" && !path.IsAbs(dir) {
		log.Warnf("working_dir %q is relative, and is taken from the container's root", dir)
	}
	asked := config.GetLinux().GetSecurityContext().GetCapabilities()
	for _, name := range slices.Concat(asked.GetAddCapabilities(), asked.GetDropCapabilities(), asked.GetAddAmbientCapabilities()) {
		if !confine.IsCapability(name) {
			log.Warnf("Ignoring %.256q, which is not a capability of this kernel", name)
		}
	}
	for _, m := range config.GetMounts() {
		if m.GetImage().GetImage() != "" && m.GetPropagation() != runtimeapi.MountPropagation_PROPAGATION_PRIVATE {
			log.Warnf("Ignoring the propagation of the image volume at %q", m.GetContainerPath())
		}
	}
	for _, d := range config.GetDevices() {
		if strings.Trim(d.GetPermissions(), "rwm") != "" || d.GetContainerPath() != "" && !path.IsAbs(d.GetContainerPath()) {
			log.Warnf("Device %q has a relative path or an unknown permission, and is added as %q with %s", d.GetHostPath(), backend.DeviceOf(d).Destination, backend.DeviceOf(d).Permissions)
		}
	}
}
