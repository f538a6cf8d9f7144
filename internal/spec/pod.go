package spec

import (
	"context"
	"path/filepath"
	"slices"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/spec/validate"
)

const (
	// A pause container takes the least CPU, and is the last thing in its pod that the OOM killer takes.
	pauseCPUShares = 2
	pauseOOMScore  = -998
)

// Handler refuses a pod that asks for an unknown runtime handler, or for more than its handler can do.
func (r *Resolver) Handler(name string, config *runtimeapi.PodSandboxConfig) (backend.Handler, error) {
	facts, options := r.options.Facts(), config.GetLinux().GetSecurityContext().GetNamespaceOptions()
	if config.GetAnnotations()[untrustedAnnotation] == "true" {
		if err := admitUntrusted(name, options, facts); err != nil {
			return backend.Handler{}, err
		}
		name = untrustedHandler
	}
	handler, err := facts.RequireHandler(name)
	switch {
	case err != nil, !validate.OwnUserNamespace(options):
	case !handler.UserNamespaces:
		err = r.noUserNamespaces("namespace_options.userns_options", handler)
	case options.GetNetwork() == runtimeapi.NamespaceMode_NODE && !facts.UserNamespacesHostNetwork:
		err = errclass.Unsupported.Errorf("namespace_options.userns_options: a user namespace cannot be combined with the node's network here")
	}
	return handler, err
}

// Before RuntimeClass, a pod asked for a sandbox with this annotation, and containerd's plugin still honours it
// (GetSandboxRuntime, in its internal/cri/config). To ignore it would run the pod on the node's kernel.
const untrustedAnnotation, untrustedHandler = "io.kubernetes.cri.untrusted-workload", "untrusted"

func admitUntrusted(handler string, options *runtimeapi.NamespaceOption, facts *backend.Facts) error {
	_, configured := facts.Handler(untrustedHandler)
	switch {
	case handler != "" && handler != untrustedHandler:
		return errclass.Invalid.Errorf("the annotation %s selects the runtime handler %q, but the pod names %q", untrustedAnnotation, untrustedHandler, handler)
	case slices.Contains([]runtimeapi.NamespaceMode{options.GetNetwork(), options.GetPid(), options.GetIpc()}, runtimeapi.NamespaceMode_NODE):
		return errclass.Invalid.Errorf("a pod with the annotation %s cannot use the node's network, PID or IPC namespace", untrustedAnnotation)
	case !configured:
		return errclass.Invalid.Errorf("the annotation %s needs a runtime handler named %q (add one, or use a RuntimeClass)", untrustedAnnotation, untrustedHandler)
	}
	return nil
}

func (r *Resolver) noUserNamespaces(field string, handler backend.Handler) error {
	return errclass.Unsupported.Errorf("%s: runtime handler %q on %s %s has no user namespaces or ID-mapped mounts (they take --backend containerd with containerd 2.0, runc 1.2 or crun, and Linux 6.3)",
		field, handler.Name, r.options.DaemonName, r.options.Facts().Version)
}

// CgroupParent puts kubelet's path in the driver's form. Under systemd its last element names the slice.
func CgroupParent(driver, asked string) (string, error) {
	switch {
	case asked == "":
		return "", nil
	case driver != backend.Systemd:
		return filepath.Join("/", asked), nil
	case !strings.HasSuffix(filepath.Base(asked), ".slice"):
		return "", errclass.Invalid.Errorf("linux.cgroup_parent %q is not a slice, and the cgroup driver here is systemd (give kubelet the same driver)", asked)
	}
	return filepath.Base(asked), nil
}

// Pause resolves a pod's pause container. The core adds its Ref, Labels and Sysctls.
func (r *Resolver) Pause(ctx context.Context, pod Pod) (*backend.Pause, error) {
	image, err := r.options.Images.Pause(ctx, pod.Handler.Name)
	if err != nil {
		return nil, err
	}
	pause := &backend.Pause{Process: backend.Process{
		Pod: pod.Pod, Image: image, Env: Env(nil, image.Config, pod.Hostname), WorkingDir: WorkingDir(nil, image.Config),
		Resources: &runtimeapi.LinuxContainerResources{CpuShares: pauseCPUShares, OomScoreAdj: max(pauseOOMScore, r.Limits.LeastOOMScore)},
	}}
	pause.Annotations = passedAnnotations(pod, nil)
	if pod.Handler.Sandboxed {
		pause.Mounts = pod.Mounts
	}
	if pause.Args, err = Args(nil, image.Config); err != nil {
		return nil, errclass.WrongState.Errorf("the pause image has no command (check --pod-infra-container-image)")
	}
	security := pod.Config.GetLinux().GetSecurityContext()
	if pause.User, err = r.users.Resolve(ctx, image, security, ""); err != nil {
		return nil, err
	}
	pause.Security, err = r.Confine.Pause(security, pod.SELinux)
	return pause, err
}
