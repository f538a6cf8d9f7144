package docker

import "github.com/criserver/criserver/internal/backend"

// labelAnnotations stores annotations as cri-dockerd does, for the log shippers that read them from Docker
// (makeLabels in its core/helpers.go).
func labelAnnotations(labels, annotations map[string]string) {
	for key, value := range annotations {
		labels[backend.LabelAnnotationPrefix+key] = value
	}
}
