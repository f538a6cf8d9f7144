package spec

import (
	"context"
	"fmt"
	"path/filepath"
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

// CheckHandler refuses a pod that asks for an unknown runtime handler, or for more than its handler can do.
func (r *Resolver) CheckHandler(name string, options *runtimeapi.NamespaceOption) error {
	facts := r.options.Facts()
	handler, known := facts.Handler(name)
	switch {
	case !known:
		return errclass.Invalid.Errorf("runtime_handler %.256q is not configured on this node (it has %s)", name, handlerNames(facts))
	case !validate.OwnUserNamespace(options):
		return nil
	case !handler.UserNamespaces:
		return r.noUserNamespaces("namespace_options.userns_options", handler)
	case options.GetNetwork() == runtimeapi.NamespaceMode_NODE && !facts.UserNamespacesHostNetwork:
		return errclass.Unsupported.Errorf("namespace_options.userns_options: a user namespace cannot be combined with the node's network here")
	}
	return nil
}

func (r *Resolver) noUserNamespaces(field string, handler backend.Handler) error {
	return errclass.Unsupported.Errorf("%s: runtime handler %q on %s %s has no user namespaces or ID-mapped mounts (they take --backend containerd with containerd 2.0, runc 1.2 or crun, and Linux 6.3)",
		field, handler.Name, r.options.DaemonName, r.options.Facts().Version)
}

func handlerNames(facts *backend.Facts) string {
	var names []string
	for _, handler := range facts.Handlers {
		names = append(names, fmt.Sprintf("%q", handler.Name))
	}
	return strings.Join(names, ", ")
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
	image, err := r.options.Images.Pause(ctx, pod.Handler)
	if err != nil {
		return nil, err
	}
	pause := &backend.Pause{Process: backend.Process{
		Pod: pod.Pod, Image: image, Env: Env(nil, image.Config, pod.Hostname), WorkingDir: WorkingDir(nil, image.Config),
		Resources: &runtimeapi.LinuxContainerResources{CpuShares: pauseCPUShares, OomScoreAdj: max(pauseOOMScore, r.Limits.LeastOOMScore)},
	}}
	if handler, _ := r.options.Facts().Handler(pod.Handler); handler.Sandboxed {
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
