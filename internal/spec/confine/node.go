package confine

import (
	"fmt"

	"github.com/containerd/containerd/v2/pkg/apparmor"
	"github.com/containerd/containerd/v2/pkg/cap"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/opencontainers/selinux/go-selinux"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

// Node is what the kernel here offers.
type Node struct {
	// Held are the capabilities that we have, and so the most that a container can get.
	Held     []string
	AppArmor bool
	// base, unless nil, replaces the default capabilities.
	base    *specs.LinuxCapabilities
	SELinux SELinux
}

// Probe looks at this node.
func Probe(mode SELinuxMode) (Node, error) {
	held, err := cap.Current()
	if err != nil {
		return Node{}, fmt.Errorf("read our own capabilities: %w", err)
	}
	node := Node{Held: held, AppArmor: apparmor.HostSupports(), SELinux: SELinux{Mode: mode, InKernel: selinux.GetEnabled()}}
	return node, node.SELinux.CheckKernel()
}

// From returns the node with the default capabilities of a handler's base spec, which may be nil.
func (n Node) From(base *specs.Spec) Node {
	if base != nil && base.Process != nil {
		n.base = base.Process.Capabilities
	}
	return n
}

// Pause resolves the confinement of a pod's pause container, which needs no capability.
func (n Node) Pause(context *runtimeapi.LinuxSandboxSecurityContext, pod Labels) (backend.Security, error) {
	security := backend.Security{ProcessLabel: pod.Process, MountLabel: pod.Mount}
	var err error
	if security.Seccomp, err = seccomp(context.GetSeccomp(), legacyField(context, "seccomp_profile_path")); err != nil {
		return security, err
	}
	security.AppArmor, err = n.appArmor(context.GetApparmor(), "", false)
	return security, err
}

// Container resolves the confinement of a workload. Privileged lifts all but a named AppArmor profile.
func (n Node) Container(context *runtimeapi.LinuxContainerSecurityContext, pod Labels) (backend.Security, error) {
	var security backend.Security
	var err error
	if security.Capabilities, security.Ambient, err = n.Capabilities(context.GetCapabilities(), context.GetPrivileged()); err != nil {
		return security, err
	}
	if security.AppArmor, err = n.appArmor(context.GetApparmor(), legacyField(context, "apparmor_profile"), context.GetPrivileged()); err != nil {
		return security, err
	}
	if context.GetPrivileged() {
		security.Seccomp = unconfined
		return security, nil
	}
	if security.Seccomp, err = seccomp(context.GetSeccomp(), legacyField(context, "seccomp_profile_path")); err != nil {
		return security, err
	}
	labels, err := pod.with(context.GetSelinuxOptions())
	security.ProcessLabel, security.MountLabel = labels.Process, labels.Mount
	return security, err
}
