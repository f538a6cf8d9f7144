package dockershim

import (
	"context"
	"fmt"
	"maps"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/filters"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// These are spelt here, and not taken from the product, so that a mistake there shows.
const (
	labelType    = "io.kubernetes.docker.type"
	labelLogPath = "io.kubernetes.container.logpath"
	labelSandbox = "io.kubernetes.sandbox.id"
	labelName    = "io.kubernetes.container.name"
	annotation   = "annotation."
	typeSandbox  = "podsandbox"
)

func dockerName(name string, pod *runtimeapi.PodSandboxMetadata, attempt uint32) string {
	return fmt.Sprintf("k8s_%s_%s_%s_%s_%d", name, pod.GetName(), pod.GetNamespace(), pod.GetUid(), attempt)
}

func dockerLabels(labels, annotations, own map[string]string) map[string]string {
	maps.Copy(own, labels)
	for key, value := range annotations {
		own[annotation+key] = value
	}
	return own
}

func cgroupParent(pod *runtimeapi.PodSandboxConfig) string {
	if testbed.SystemdCgroups() {
		return path.Base(pod.GetLinux().GetCgroupParent())
	}
	return pod.GetLinux().GetCgroupParent()
}

// An object is a sandbox or a container, as its name and labels describe it.
type object struct {
	container.InspectResponse
	name                string
	attempt             uint32
	pod                 *runtimeapi.PodSandboxMetadata
	labels, annotations map[string]string
}

func (s *standIn) inspect(ctx context.Context, id string) (object, error) {
	inspected, err := s.docker.ContainerInspect(ctx, id)
	if err != nil {
		return object{}, err
	}
	parts := strings.Split(inspected.Name, "_")
	attempt, err := strconv.ParseUint(parts[5], 10, 32)
	o := object{
		InspectResponse: inspected, name: parts[1], attempt: uint32(attempt), labels: map[string]string{}, annotations: map[string]string{},
		pod: &runtimeapi.PodSandboxMetadata{Name: parts[2], Namespace: parts[3], Uid: parts[4], Attempt: uint32(attempt)},
	}
	for key, value := range inspected.Config.Labels {
		if rest, found := strings.CutPrefix(key, annotation); found {
			o.annotations[rest] = value
		} else {
			o.labels[key] = value
		}
	}
	if o.labels[labelType] == typeSandbox {
		delete(o.labels, labelName)
	}
	for _, key := range []string{labelType, labelLogPath, labelSandbox} {
		delete(o.labels, key)
	}
	return o, err
}

func (s *standIn) list(ctx context.Context, kind string, selector map[string]string) ([]object, error) {
	filter := filters.NewArgs(filters.Arg("label", labelType+"="+kind))
	for key, value := range selector {
		filter.Add("label", key+"="+value)
	}
	summaries, err := s.docker.ContainerList(ctx, container.ListOptions{All: true, Filters: filter})
	var objects []object
	for _, summary := range summaries {
		if o, err := s.inspect(ctx, summary.ID); err == nil { // It may have been removed since.
			objects = append(objects, o)
		}
	}
	return objects, err
}

func nanoseconds(text string) int64 {
	parsed, err := time.Parse(time.RFC3339Nano, text)
	if err != nil || parsed.Year() == 1 {
		return 0
	}
	return parsed.UnixNano()
}
