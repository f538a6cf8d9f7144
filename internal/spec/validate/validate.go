// Package validate refuses CRI requests that are wrong on any node. Each error names the field.
//
// What Kubernetes lets through and containerd's plugin runs is refused only if running it would be unsafe
// or untrue. Otherwise it gets a warning. docs/cri-support.md lists both kinds.
//
// Checks are joined with cmp.Or, which returns the first error: one clear sentence serves better than a list.
package validate

import (
	"cmp"
	"math"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
)

const (
	// maxNameBytes is well above Kubernetes' longest name, 253 bytes, and keeps the names within a daemon's label.
	maxNameBytes = 512
	// maxIDRanges is the kernel's limit for a user namespace.
	maxIDRanges = 340
)

func invalid(format string, args ...any) error { return errclass.Invalid.Errorf(format, args...) }

func name(field, value string) error {
	if value == "" {
		return invalid("%s is required", field)
	}
	return cmp.Or(length(field, value, maxNameBytes), text(field, value))
}

func length(field, value string, limit int) error {
	if len(value) > limit {
		return invalid("%s is %d bytes long, and the limit is %d", field, len(value), limit)
	}
	return nil
}

// text refuses what the kernel would cut short.
func text(field string, values ...string) error {
	for _, value := range values {
		if strings.ContainsRune(value, 0) {
			return invalid("%s holds a NUL byte", field)
		}
	}
	return nil
}

func enum[E ~int32](field string, value E, names map[int32]string) error {
	if _, known := names[int32(value)]; !known {
		return invalid("%s has the unknown value %d", field, int32(value))
	}
	return nil
}

func linuxOnly(field string, set bool) error {
	if set {
		return errclass.Unsupported.Errorf("%s is set, but criserver runs only Linux containers", field)
	}
	return nil
}

func ids(field string, values ...int64) error {
	for _, id := range values {
		if id < 0 || id > math.MaxInt32 {
			return invalid("%s %d is outside 0 to %d", field, id, math.MaxInt32)
		}
	}
	return nil
}

// securityContext is what the sandbox's and the container's have in common.
type securityContext interface {
	GetRunAsUser() *runtimeapi.Int64Value
	GetRunAsGroup() *runtimeapi.Int64Value
	GetSupplementalGroups() []int64
	GetSupplementalGroupsPolicy() runtimeapi.SupplementalGroupsPolicy
	GetNamespaceOptions() *runtimeapi.NamespaceOption
	GetSeccomp() *runtimeapi.SecurityProfile
}

func security(context securityContext, username string) error {
	if context.GetRunAsGroup() != nil && context.GetRunAsUser() == nil && username == "" {
		return invalid("run_as_group (RunAsGroup) is set without run_as_user (RunAsUser) or run_as_username (RunAsUsername): set a user too")
	}
	if context.GetRunAsUser() != nil && username != "" {
		return invalid("run_as_user and run_as_username are both set: choose one")
	}
	if strings.ContainsAny(username, ":\x00") {
		return invalid("run_as_username %.256q is not a user name", username)
	}
	options := context.GetNamespaceOptions()
	return cmp.Or(
		ids("run_as_user", context.GetRunAsUser().GetValue()),
		ids("run_as_group", context.GetRunAsGroup().GetValue()),
		ids("supplemental_groups", context.GetSupplementalGroups()...),
		enum("supplemental_groups_policy", context.GetSupplementalGroupsPolicy(), runtimeapi.SupplementalGroupsPolicy_name),
		enum("namespace_options.pid", options.GetPid(), runtimeapi.NamespaceMode_name),
		untargeted("namespace_options.network", options.GetNetwork()),
		untargeted("namespace_options.ipc", options.GetIpc()),
		userNamespace(options.GetUsernsOptions()),
		Path("seccomp.localhost_ref", context.GetSeccomp().GetLocalhostRef()),
	)
}

func untargeted(field string, mode runtimeapi.NamespaceMode) error {
	if mode == runtimeapi.NamespaceMode_TARGET {
		return invalid("%s cannot be TARGET: only a container's PID namespace can", field)
	}
	return enum(field, mode, runtimeapi.NamespaceMode_name)
}

func userNamespace(user *runtimeapi.UserNamespace) error {
	const field = "namespace_options.userns_options"
	switch {
	case user == nil:
		return nil
	case user.GetMode() == runtimeapi.NamespaceMode_NODE:
		if len(user.GetUids())+len(user.GetGids()) > 0 {
			return invalid("%s has ID mappings, but its mode is NODE", field)
		}
		return nil
	case user.GetMode() != runtimeapi.NamespaceMode_POD:
		return invalid("%s.mode is %s, and must be POD or NODE", field, user.GetMode())
	}
	return cmp.Or(podMapping(field+".uids", user.GetUids()), podMapping(field+".gids", user.GetGids()))
}

// podMapping accepts what kubelet sends and other runtimes accept: one range that starts at root.
func podMapping(field string, ranges []*runtimeapi.IDMapping) error {
	if len(ranges) != 1 || ranges[0].GetContainerId() != 0 {
		return invalid("%s must be exactly one range, starting at container ID 0", field)
	}
	return mappings(field, ranges)
}

func mappings(field string, ranges []*runtimeapi.IDMapping) error {
	if len(ranges) > maxIDRanges {
		return invalid("%s has %d ranges, and the limit is %d", field, len(ranges), maxIDRanges)
	}
	for _, r := range ranges {
		if r.GetLength() == 0 || uint64(max(r.GetHostId(), r.GetContainerId()))+uint64(r.GetLength()) > math.MaxUint32 {
			return invalid("%s has a range that is empty or passes the largest ID", field)
		}
	}
	return nil
}

// Command checks the command of an exec.
func Command(command []string) error {
	if len(command) == 0 {
		return invalid("cmd is required")
	}
	return cmp.Or(Path("cmd: the program's path", command[0]), text("cmd", command...))
}
