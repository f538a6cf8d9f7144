package validate

import (
	"unicode/utf8"

	"github.com/sirupsen/logrus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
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
}
