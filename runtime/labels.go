package runtime

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/proto/statev1"
)

// reservedLabels steer us or containerd, or would pass for annotations. A request's labels with these
// prefixes stay in its record only.
var reservedLabels = []string{"io.criserver.", "io.cri-containerd.", "containerd.io/", backend.LabelAnnotationPrefix}

// identity is the value of backend.LabelIdentity. It is stored state: fields are only ever added.
type identity struct {
	Pod        string `json:"pod"`
	Namespace  string `json:"namespace"`
	UID        string `json:"uid"`
	PodAttempt uint32 `json:"podAttempt,omitempty"`
	Container  string `json:"container,omitempty"`
	Attempt    uint32 `json:"attempt,omitempty"`
	ImageID    string `json:"imageID,omitempty"`
	LogDir     string `json:"logDir,omitempty"`
	LogPath    string `json:"logPath,omitempty"`
}

func (s *Service) pauseLabels(v *podView) map[string]string {
	labels := s.daemonLabels(v, v.GetConfig().GetLabels(), identity{})
	labels[backend.LabelRole], labels[backend.LabelKey] = backend.RolePause, v.GetKey()
	if !s.traits.JoinsByPath {
		// cri-dockerd names it so. containerd's plugin does not, and cAdvisor's series then have an empty container label.
		labels[backend.LabelContainerName] = "POD"
	}
	return labels
}

func (s *Service) containerLabels(v *podView, r *statev1.Container) map[string]string {
	labels := s.daemonLabels(v, r.GetLabels(), identity{
		Container: r.GetMetadata().GetName(), Attempt: r.GetMetadata().GetAttempt(), ImageID: r.GetImageId(),
		LogDir: r.GetLogDirectory(), LogPath: r.GetLogPath(),
	})
	labels[backend.LabelRole], labels[backend.LabelKey], labels[backend.LabelPodID] = backend.RoleContainer, r.GetKey(), v.GetId()
	labels[backend.LabelContainerName] = cmp.Or(labels[backend.LabelContainerName], r.GetMetadata().GetName())
	return labels
}

func (s *Service) daemonLabels(v *podView, asked map[string]string, who identity) map[string]string {
	metadata := v.GetConfig().GetMetadata()
	who.Pod, who.Namespace, who.UID, who.PodAttempt = metadata.GetName(), metadata.GetNamespace(), metadata.GetUid(), metadata.GetAttempt()
	labels := who.kubeletLabels()
	maps.Copy(labels, withoutReserved(asked))
	encoded, _ := json.Marshal(who) // Strings and numbers always encode.
	labels[backend.LabelOwner], labels[backend.LabelPodKey], labels[backend.LabelIdentity] = s.store.Root(), v.GetKey(), string(encoded)
	return labels
}

func (who identity) kubeletLabels() map[string]string {
	return map[string]string{backend.LabelPodName: who.Pod, backend.LabelPodNamespace: who.Namespace, backend.LabelPodUID: who.UID}
}

func withoutReserved(labels map[string]string) map[string]string {
	kept := maps.Clone(labels)
	maps.DeleteFunc(kept, func(key, _ string) bool {
		return slices.ContainsFunc(reservedLabels, func(prefix string) bool { return strings.HasPrefix(key, prefix) })
	})
	return kept
}

// digestOf tells a retry from a different request with the same name.
func digestOf(request proto.Message) string {
	encoded, _ := proto.MarshalOptions{Deterministic: true}.Marshal(request) // It has just been decoded.
	sum := sha256.Sum256(encoded)
	return hex.EncodeToString(sum[:16])
}

// containerDigest leaves out what kubelet changes between tries: the order of variables and mounts,
// and the random name of the termination log.
func containerDigest(config *runtimeapi.ContainerConfig) string {
	config = proto.CloneOf(config)
	slices.SortStableFunc(config.Envs, func(a, b *runtimeapi.KeyValue) int { return cmp.Compare(a.GetKey(), b.GetKey()) })
	slices.SortStableFunc(config.Mounts, func(a, b *runtimeapi.Mount) int { return cmp.Compare(a.GetContainerPath(), b.GetContainerPath()) })
	for _, mount := range config.Mounts {
		if mount.GetContainerPath() == config.GetAnnotations()["io.kubernetes.container.terminationMessagePath"] {
			mount.HostPath = ""
		}
	}
	return digestOf(config)
}
