package runtime

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"time"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/criserver/criserver/internal/backend"
)

// CRI leaves a verbose status free in form, so agents read that of containerd's CRI plugin (ContainerInfo and
// SandboxInfo, in its internal/cri/server). Where ours says the same thing, it has the plugin's name and shape.

// describeLimit bounds the questions that a status asks of the daemon, which only a verbose one does.
const describeLimit = 2 * time.Second

type namespaceInfo struct {
	Net  string `json:"net,omitempty"`
	IPC  string `json:"ipc,omitempty"`
	UTS  string `json:"uts,omitempty"`
	User string `json:"user,omitempty"`
}

type daemonInfo struct {
	backend.Runtime
	RuntimeSpec   *specs.Spec     `json:"runtimeSpec,omitempty"`
	SpecIsPartial bool            `json:"runtimeSpecIsPartial,omitempty"`
	Daemon        json.RawMessage `json:"daemon,omitempty"`
	DaemonError   string          `json:"daemonError,omitempty"`

	image           string
	specLacksLimits bool
}

// describe asks the daemon about one of a pod's containers, or its pause container.
func (s *Service) describe(ctx context.Context, pod *podView, ref backend.Ref) daemonInfo {
	ctx, cancel := context.WithTimeout(ctx, describeLimit)
	defer cancel()
	var fields map[string]json.RawMessage
	var description backend.Description
	described, err := s.backend.Describe(ctx, ref)
	if err == nil {
		err = errors.Join(json.Unmarshal(described, &fields), json.Unmarshal(described, &description))
	}
	if err != nil {
		return daemonInfo{DaemonError: err.Error()}
	}
	info := daemonInfo{
		Runtime: description.Runtime, RuntimeSpec: description.Spec, SpecIsPartial: description.SpecIsPartial,
		image: description.Image, specLacksLimits: description.SpecLacksLimits,
	}
	for _, key := range []string{"runtimeSpec", "runtimeSpecIsPartial", "runtimeSpecLacksLimits"} {
		delete(fields, key)
	}
	info.Daemon, _ = json.Marshal(fields) // It has just been decoded.
	if spec := info.RuntimeSpec; spec != nil && spec.Linux != nil {
		showNamespace(spec, specs.NetworkNamespace, pod.paths().Net)
		showNamespace(spec, specs.IPCNamespace, pod.paths().IPC)
	}
	return info
}

// showNamespace gives a namespace of the pod the path of its pin, by which tools enter it. A spec has no
// path for a namespace that its container makes.
func showNamespace(spec *specs.Spec, kind specs.LinuxNamespaceType, pin string) {
	if pin == "" {
		return
	}
	at := slices.IndexFunc(spec.Linux.Namespaces, func(namespace specs.LinuxNamespace) bool { return namespace.Type == kind })
	if at < 0 {
		spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: kind, Path: pin})
	} else if spec.Linux.Namespaces[at].Path == "" {
		spec.Linux.Namespaces[at].Path = pin
	}
}

// verbose encodes a status's info, whose values must be JSON.
func verbose[T podInfo | containerInfo | nodeInfo | pluginConfig](key string, info T) (map[string]string, error) {
	encoded, err := json.Marshal(info)
	return map[string]string{key: string(encoded)}, err
}
