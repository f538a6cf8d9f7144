// Package confine resolves a security context into capabilities, profiles and labels.
package confine

import (
	"errors"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/pkg/cap"
	"golang.org/x/sys/unix"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
)

const allCapabilities = "CAP_ALL"

// defaultCapabilities is the set that Docker and containerd both grant.
var defaultCapabilities = []string{
	"CAP_AUDIT_WRITE", "CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_KILL", "CAP_MKNOD",
	"CAP_NET_BIND_SERVICE", "CAP_NET_RAW", "CAP_SETFCAP", "CAP_SETGID", "CAP_SETPCAP", "CAP_SETUID", "CAP_SYS_CHROOT",
}

// kernelCapabilities are those that exist here, held or not. Linux before 5.8 has no CAP_BPF, for one.
var kernelCapabilities = func() (names []string) {
	for number := 0; cap.FromNumber(number) != ""; number++ {
		if _, err := unix.PrctlRetInt(unix.PR_CAPBSET_READ, uintptr(number), 0, 0, 0); !errors.Is(err, unix.EINVAL) {
			names = append(names, cap.FromNumber(number))
		}
	}
	return names
}()

// Capabilities applies ALL first and single names after it, with a drop beating an add. ALL and
// privileged mean all that this node holds. Names that the kernel does not know are ignored,
// as runc ignores them (libcontainer/capabilities).
func (n Node) Capabilities(asked *runtimeapi.Capability, privileged bool) (granted, ambient []string, err error) {
	add, drop, wantAmbient := known(asked.GetAddCapabilities()), known(asked.GetDropCapabilities()), known(asked.GetAddAmbientCapabilities())
	if slices.Contains(wantAmbient, allCapabilities) {
		return nil, nil, errclass.Invalid.Errorf("capabilities.add_ambient_capabilities cannot hold ALL: name each one")
	}
	add = append(add, wantAmbient...)
	for _, name := range add {
		if name != allCapabilities && !privileged && !slices.Contains(n.Held, name) && !slices.Contains(drop, name) {
			return nil, nil, errclass.Unsupported.Errorf("capabilities: this node does not hold %s, so it cannot grant it", name)
		}
	}

	defaults := defaultCapabilities
	if n.base != nil {
		defaults = known(n.base.Bounding)
	}
	for _, name := range n.Held {
		inBase := slices.Contains(add, allCapabilities) || slices.Contains(defaults, name)
		wanted := slices.Contains(add, name) || inBase && !slices.Contains(drop, allCapabilities)
		if privileged || wanted && !slices.Contains(drop, name) {
			granted = append(granted, name)
			if slices.Contains(wantAmbient, name) {
				ambient = append(ambient, name)
			}
		}
	}
	return granted, ambient, nil
}

// IsCapability reports whether a request's name is ALL, or a capability of this kernel.
func IsCapability(name string) bool {
	name = canonical(name)
	return name == allCapabilities || slices.Contains(kernelCapabilities, name)
}

// canonical accepts a name in any case, with or without CAP_, as manifests spell it.
func canonical(name string) string { return "CAP_" + strings.TrimPrefix(strings.ToUpper(name), "CAP_") }

func known(names []string) (spelled []string) {
	for _, name := range names {
		if IsCapability(name) {
			spelled = append(spelled, canonical(name))
		}
	}
	return spelled
}
