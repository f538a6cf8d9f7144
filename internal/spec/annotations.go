package spec

import (
	"path"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// shimGroup would move a container out of its pod's shim, which is where we look for it.
const shimGroup = "io.containerd.runc.v2.group"

// passedAnnotations returns those that match the handler's patterns, with the container's over the pod's. No others
// reach the runtime, because it takes orders from annotations. container is nil for a pause container.
func passedAnnotations(pod Pod, container *runtimeapi.ContainerConfig) map[string]string {
	passed := map[string]string{}
	pass := func(asked map[string]string, patterns []string) {
		for _, pattern := range patterns {
			for name, value := range asked {
				// The configuration refuses a bad pattern.
				if matches, _ := path.Match(pattern, name); matches && name != shimGroup {
					passed[name] = value
				}
			}
		}
	}
	pass(pod.Config.GetAnnotations(), pod.Handler.Settings.PodAnnotations)
	pass(container.GetAnnotations(), pod.Handler.Settings.ContainerAnnotations)
	return passed
}
