package runtime

import (
	"context"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/spec/ocispec"
)

type containerInfo struct {
	SandboxID      string                      `json:"sandboxID"`
	PID            int64                       `json:"pid"`
	RuntimeHandler string                      `json:"runtimeHandler"`
	Namespaces     namespaceInfo               `json:"namespaces"`
	LayerDir       string                      `json:"writableLayer,omitempty"`
	Config         *runtimeapi.ContainerConfig `json:"config"`
	// ConfigIsPartial is set where the record or the daemon could not give its part of Config.
	ConfigIsPartial bool `json:"configIsPartial,omitempty"`
	daemonInfo
}

func (s *Service) containerInfo(ctx context.Context, c *container, v *containerView) containerInfo {
	pod := c.pod.View()
	info := containerInfo{
		SandboxID: v.GetPodId(), PID: v.GetPid(), RuntimeHandler: pod.GetHandler(), Namespaces: namespaceInfo(pod.paths()),
		LayerDir: v.GetLayerDir(), daemonInfo: s.describe(ctx, pod, s.ref(c)),
	}
	spec := info.RuntimeSpec
	if spec == nil || spec.Process == nil || spec.Linux == nil || spec.Linux.Resources == nil {
		spec = nil
	} else if info.specLacksLimits && v.GetResources() != nil {
		ocispec.SetResources(spec.Linux.Resources, v.GetResources())
	}
	info.Config, info.ConfigIsPartial = v.config(spec), spec == nil || v.GetRequestRest() == nil
	if spec == nil && v.GetRequestRest() == nil {
		// Agents read no security context as an unprivileged one. Only a privileged pod holds a privileged container.
		info.Config.Linux.SecurityContext = &runtimeapi.LinuxContainerSecurityContext{Privileged: pod.security().GetPrivileged() || pod.GetRebuilt()}
	}
	return info
}

// requestRest is what a record keeps of a request beside its other fields. Of the command and its arguments,
// which may hold secrets, it keeps only the number of words.
func requestRest(config *runtimeapi.ContainerConfig) *runtimeapi.ContainerConfig {
	return &runtimeapi.ContainerConfig{
		Command: make([]string, len(config.GetCommand())), Args: make([]string, len(config.GetArgs())),
		WorkingDir: config.GetWorkingDir(), StdinOnce: config.GetStdinOnce(), StopSignal: config.GetStopSignal(),
		Devices: config.GetDevices(), CDIDevices: config.GetCDIDevices(),
		Linux: &runtimeapi.LinuxContainerConfig{SecurityContext: config.GetLinux().GetSecurityContext()},
	}
}

// config puts a container's request together again from its record and its spec, which is nil if the daemon
// did not answer. The resources are the present ones, and the environment includes the image's.
func (v *containerView) config(spec *specs.Spec) *runtimeapi.ContainerConfig {
	config := &runtimeapi.ContainerConfig{Linux: &runtimeapi.LinuxContainerConfig{}}
	if rest := v.GetRequestRest(); rest != nil {
		proto.Merge(config, rest)
	} else if spec != nil {
		config.Command, config.WorkingDir = spec.Process.Args, spec.Process.Cwd
		config.Linux.SecurityContext = securityOf(spec)
	}
	config.Metadata, config.Image, config.Labels, config.Annotations = v.GetMetadata(), v.GetImage(), v.GetLabels(), v.GetAnnotations()
	config.Mounts, config.LogPath, config.Tty, config.Stdin = v.GetMounts(), v.GetLogPath(), v.GetTty(), v.GetStdin()
	config.Linux.Resources = v.GetResources()
	if spec == nil {
		config.Command, config.Args = nil, nil
		return config
	}

	// The request's arguments end the command line. What comes before them is its command, or the image's entrypoint.
	words := spec.Process.Args
	split := max(len(words)-len(config.GetArgs()), 0)
	if config.Args = words[split:]; len(config.GetCommand()) > 0 {
		config.Command = words[:split]
	}
	for _, variable := range spec.Process.Env {
		name, value, _ := strings.Cut(variable, "=")
		config.Envs = append(config.Envs, &runtimeapi.KeyValue{Key: name, Value: []byte(value)})
	}
	return config
}

// securityOf is for a record that lacks the request's security context. Only a privileged container may use
// every device, or write to sysfs.
func securityOf(spec *specs.Spec) *runtimeapi.LinuxContainerSecurityContext {
	allDevices := slices.ContainsFunc(spec.Linux.Resources.Devices, func(rule specs.LinuxDeviceCgroup) bool {
		return rule.Allow && (rule.Type == "" || rule.Type == "a")
	})
	writableSysfs := slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool { return m.Type == "sysfs" && !slices.Contains(m.Options, "ro") })
	return &runtimeapi.LinuxContainerSecurityContext{
		Privileged: allDevices || writableSysfs, NoNewPrivs: spec.Process.NoNewPrivileges, ReadonlyRootfs: spec.Root != nil && spec.Root.Readonly,
		RunAsUser:   &runtimeapi.Int64Value{Value: int64(spec.Process.User.UID)},
		MaskedPaths: spec.Linux.MaskedPaths, ReadonlyPaths: spec.Linux.ReadonlyPaths,
	}
}
