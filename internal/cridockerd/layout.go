package cridockerd

import (
	"fmt"
	"strconv"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

// The conventions of dockershim and cri-dockerd, which the Docker backend follows too.
const (
	// LabelType holds TypePause or TypeContainer.
	LabelType     = "io.kubernetes.docker.type"
	TypePause     = "podsandbox"
	TypeContainer = "container"
	LabelLogPath  = "io.kubernetes.container.logpath"
	// NamePrefix begins a container's name, as Docker reports it.
	NamePrefix = "/k8s_"
)

// A name holds the only copy of a container's metadata. In a pause container's, the attempt is the pod's.
type name struct {
	container string
	attempt   uint32
	pod       *runtimeapi.PodSandboxMetadata
}

// parseName reads k8s_CONTAINER_POD_NAMESPACE_UID_ATTEMPT, which has a random seventh part if that
// name was taken (cri-dockerd's core/naming.go).
func parseName(text string) (name, error) {
	if parts := strings.Split(strings.TrimPrefix(text, NamePrefix), "_"); len(parts) == 5 || len(parts) == 6 {
		if attempt, err := strconv.ParseUint(parts[4], 10, 32); err == nil {
			return name{parts[0], uint32(attempt), &runtimeapi.PodSandboxMetadata{Name: parts[1], Namespace: parts[2], Uid: parts[3]}}, nil
		}
	}
	return name{}, fmt.Errorf("the name of container %s is not of the form k8s_CONTAINER_POD_NAMESPACE_UID_ATTEMPT", strings.TrimPrefix(text, "/"))
}

// splitLabels returns what cri-dockerd reports as labels and annotations (extractLabels in its core/helpers.go).
func splitLabels(all map[string]string) (labels, annotations map[string]string) {
	labels, annotations = map[string]string{}, map[string]string{}
	for key, value := range all {
		annotation, isAnnotation := strings.CutPrefix(key, backend.LabelAnnotationPrefix)
		switch {
		case key == LabelType, key == LabelLogPath, key == backend.LabelPodID:
		case key == backend.LabelContainerName && all[LabelType] == TypePause:
		case isAnnotation:
			annotations[annotation] = value
		default:
			labels[key] = value
		}
	}
	return labels, annotations
}
