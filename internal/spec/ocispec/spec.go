// Package ocispec builds the OCI runtime spec of a pause container or a workload.
package ocispec

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/containerd/v2/pkg/oci"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

// Sandboxed runtimes tell a pod's containers apart by these annotations, and the runc shim serves
// all containers of one sandbox ID from one process.
const (
	annotationPrefix = "io.kubernetes.cri."
	// AnnotationSandboxID holds the pod's ID.
	AnnotationSandboxID = annotationPrefix + "sandbox-id"
)

// Node is what a spec depends on besides the request.
type Node struct {
	// Namespace is containerd's. It is the default cgroup parent under cgroupfs.
	Namespace string
	// Unified is set under cgroup v2.
	Unified     bool
	CDISpecDirs []string
}

// Pause builds a pause container's spec. A sandboxed runtime has a kernel of its own, so it is
// told the hostname and the sysctls.
func (n Node) Pause(ctx context.Context, pause *backend.Pause, sandboxed bool) (*specs.Spec, error) {
	spec, err := n.common(ctx, &pause.Process, pause.Mounts, nil)
	if err != nil {
		return nil, err
	}
	pod := pause.Pod
	spec.Root.Readonly = true
	spec.Process.NoNewPrivileges = true
	if pod.Config.GetLinux().GetSecurityContext().GetNamespaceOptions().GetPid() != runtimeapi.NamespaceMode_NODE {
		addNamespace(spec, specs.PIDNamespace, "")
	}
	if sandboxed {
		spec.Linux.Sysctl = pause.Sysctls
		if pod.Namespaces.UTS != "" {
			spec.Hostname = pod.Hostname
		}
	}
	annotate(spec, map[string]string{
		"container-type":        "sandbox",
		"sandbox-log-directory": pod.Config.GetLogDirectory(),
		"podsandbox.image-name": ImageName(pause.Image),
	})
	if resources := pod.Config.GetLinux().GetResources(); resources != nil {
		annotate(spec, map[string]string{
			"sandbox-cpu-period": strconv.FormatInt(resources.GetCpuPeriod(), 10),
			"sandbox-cpu-quota":  strconv.FormatInt(resources.GetCpuQuota(), 10),
			"sandbox-cpu-shares": strconv.FormatInt(resources.GetCpuShares(), 10),
			"sandbox-memory":     strconv.FormatInt(resources.GetMemoryLimitInBytes(), 10),
		})
	}
	return spec, confine(spec, pause.Security)
}

// Container builds a workload's spec. The mounts replace the request's, and all have a host path.
func (n Node) Container(ctx context.Context, container *backend.Container, mounts []*runtimeapi.Mount) (*specs.Spec, error) {
	settings := container.Pod.Handler.Settings
	spec, err := n.common(ctx, &container.Process, mounts, settings.BaseSpec)
	if err != nil {
		return nil, err
	}
	config := container.Config
	security := config.GetLinux().GetSecurityContext()
	spec.Root.Readonly = spec.Root.Readonly || security.GetReadonlyRootfs()
	spec.Process.NoNewPrivileges = security.GetNoNewPrivs()
	if base := settings.BaseSpec; base != nil && base.Process != nil && config.GetWorkingDir()+container.Image.Config.WorkingDir == "" {
		spec.Process.Cwd = path.Join("/", base.Process.Cwd)
	}
	if config.GetTty() {
		UseTerminal(spec.Process)
	}
	switch container.PIDMode {
	case runtimeapi.NamespaceMode_CONTAINER:
		addNamespace(spec, specs.PIDNamespace, "")
	case runtimeapi.NamespaceMode_POD, runtimeapi.NamespaceMode_TARGET:
		addNamespace(spec, specs.PIDNamespace, fmt.Sprintf("/proc/%d/ns/pid", container.JoinPID))
	case runtimeapi.NamespaceMode_NODE:
	}
	if security.GetPrivileged() {
		if err := grantPrivilege(ctx, spec, settings); err != nil {
			return nil, err
		}
	} else {
		// Empty lists mean no paths: that is how kubelet asks for an unmasked /proc.
		spec.Linux.MaskedPaths = slices.Clone(security.GetMaskedPaths())
		spec.Linux.ReadonlyPaths = slices.Clone(security.GetReadonlyPaths())
		if n.Unified {
			addNamespace(spec, specs.CgroupNamespace, "")
		}
		if settings.CgroupWritable {
			_ = oci.WithWriteableCgroupfs(ctx, nil, nil, spec) // It never fails.
		}
	}
	if err := AddDevices(ctx, spec, container, config.GetDevices()...); err != nil {
		return nil, err
	}
	annotate(spec, map[string]string{
		"container-type": "container",
		"container-name": config.GetMetadata().GetName(),
		"image-name":     cmp.Or(config.GetImage().GetUserSpecifiedImage(), ImageName(container.Image)),
	})
	if err := confine(spec, container.Security); err != nil {
		return nil, err
	}
	devices, err := CDIDeviceNames(config)
	if err != nil {
		return nil, err
	}
	return spec, InjectCDIDevices(spec, devices, n.CDISpecDirs)
}

// common is a spec with all that pause containers and workloads have in common. base may be nil.
func (n Node) common(ctx context.Context, process *backend.Process, mounts []*runtimeapi.Mount, base *specs.Spec) (*specs.Spec, error) {
	pod := process.Pod
	spec, err := n.start(ctx, process.Ref.Key, base)
	if err != nil {
		return nil, err
	}
	umask := spec.Process.User.Umask
	spec.Process.Args = slices.Clone(process.Args)
	spec.Process.Env = overEnv(spec.Process.Env, process.Env)
	spec.Process.Cwd = path.Join("/", process.WorkingDir)
	spec.Process.User = user(process.User)
	spec.Process.User.Umask = umask
	spec.Process.Rlimits = slices.Clone(process.Rlimits) // The core has merged in the base's.
	spec.Process.OOMScoreAdj = new(int(process.Resources.GetOomScoreAdj()))
	spec.Linux.CgroupsPath = n.cgroupsPath(pod, process.Ref.Key)
	var asked specs.LinuxResources
	SetResources(&asked, process.Resources)
	if err := overlay(spec.Linux.Resources, &asked); err != nil {
		return nil, fmt.Errorf("set the resources: %w", err)
	}
	joinPod(spec, pod)
	addMounts(spec, pod, mounts)
	maps.Copy(spec.Annotations, process.Annotations)
	spec.Annotations[AnnotationSandboxID] = cmp.Or(pod.ID, pod.Key)
	annotate(spec, map[string]string{
		"sandbox-name":      pod.Config.GetMetadata().GetName(),
		"sandbox-namespace": pod.Config.GetMetadata().GetNamespace(),
		"sandbox-uid":       pod.Config.GetMetadata().GetUid(),
	})
	return spec, nil
}

// UseTerminal gives a process a terminal, and a TERM variable unless it has one.
func UseTerminal(process *specs.Process) {
	process.Terminal = true
	if !slices.ContainsFunc(process.Env, func(variable string) bool { return strings.HasPrefix(variable, "TERM=") }) {
		process.Env = append(slices.Clip(process.Env), "TERM=xterm")
	}
}

// ImageName is the most readable name of an image.
func ImageName(image *backend.Image) string {
	return slices.Concat(image.RepoTags, image.RepoDigests, []string{image.ID})[0]
}

func annotate(spec *specs.Spec, values map[string]string) {
	for name, value := range values {
		spec.Annotations[annotationPrefix+name] = value
	}
}

func user(resolved *runtimeapi.LinuxContainerUser) specs.User {
	result := specs.User{UID: uint32(resolved.GetUid()), GID: uint32(resolved.GetGid())}
	for _, group := range resolved.GetSupplementalGroups() {
		result.AdditionalGids = append(result.AdditionalGids, uint32(group))
	}
	return result
}

// cgroupsPath follows the naming of containerd's CRI plugin, which monitoring agents recognise.
func (n Node) cgroupsPath(pod *backend.Pod, id string) string {
	if pod.CgroupDriver == backend.Systemd {
		return path.Base(cmp.Or(pod.CgroupParent, "system.slice")) + ":cri-containerd:" + id
	}
	return path.Join("/", cmp.Or(pod.CgroupParent, n.Namespace), id)
}

func joinPod(spec *specs.Spec, pod *backend.Pod) {
	addNamespace(spec, specs.MountNamespace, "")
	for _, pinned := range []specs.LinuxNamespace{
		{Type: specs.UserNamespace, Path: pod.Namespaces.User},
		{Type: specs.NetworkNamespace, Path: pod.Namespaces.Net},
		{Type: specs.IPCNamespace, Path: pod.Namespaces.IPC},
		{Type: specs.UTSNamespace, Path: pod.Namespaces.UTS},
	} {
		if pinned.Path != "" {
			addNamespace(spec, pinned.Type, pinned.Path)
		}
	}
	spec.Linux.UIDMappings, spec.Linux.GIDMappings = PodMappings(pod)
}

func addNamespace(spec *specs.Spec, kind specs.LinuxNamespaceType, pinned string) {
	spec.Linux.Namespaces = slices.DeleteFunc(spec.Linux.Namespaces, func(other specs.LinuxNamespace) bool { return other.Type == kind })
	spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: kind, Path: pinned})
}

// PodMappings returns the ID mappings of a pod's user namespace, or nil where it uses the node's.
func PodMappings(pod *backend.Pod) (uids, gids []specs.LinuxIDMapping) {
	if pod.Namespaces.User == "" {
		return nil, nil
	}
	options := pod.Config.GetLinux().GetSecurityContext().GetNamespaceOptions().GetUsernsOptions()
	return Mappings(options.GetUids()), Mappings(options.GetGids())
}

// Mappings converts ID mappings from CRI's form.
func Mappings(mappings []*runtimeapi.IDMapping) []specs.LinuxIDMapping {
	var result []specs.LinuxIDMapping
	for _, mapping := range mappings {
		result = append(result, specs.LinuxIDMapping{ContainerID: mapping.GetContainerId(), HostID: mapping.GetHostId(), Size: mapping.GetLength()})
	}
	return result
}
