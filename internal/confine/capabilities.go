// Package confine resolves a security context into capabilities, profiles and labels.
package confine

import (
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/pkg/cap"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
)

const allCapabilities = "CAP_ALL"

// defaultCapabilities is the set that Docker and containerd both grant.
var defaultCapabilities = []string{
	"CAP_AUDIT_WRITE", "CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_KILL", "CAP_MKNOD",
	"CAP_NET_BIND_SERVICE", "CAP_NET_RAW", "CAP_SETFCAP", "CAP_SETGID", "CAP_SETPCAP", "CAP_SETUID", "CAP_SYS_CHROOT",
}

// Capabilities applies ALL first and single names after it, with a drop beating an add. ALL and
// privileged mean all that this node holds.
func (n Node) Capabilities(asked *runtimeapi.Capability, privileged bool) (granted, ambient []string, err error) {
	add, err := canonical("add_capabilities", asked.GetAddCapabilities())
	if err != nil {
		return nil, nil, err
	}
	drop, err := canonical("drop_capabilities", asked.GetDropCapabilities())
	if err != nil {
		return nil, nil, err
	}
	wantAmbient, err := canonical("add_ambient_capabilities", asked.GetAddAmbientCapabilities())
	if err != nil {
		return nil, nil, err
	}
	if slices.Contains(wantAmbient, allCapabilities) {
		return nil, nil, errclass.Invalid.Errorf("capabilities.add_ambient_capabilities cannot hold ALL: name each one")
	}
	add = append(add, wantAmbient...)
	for _, name := range add {
		if name != allCapabilities && !privileged && !slices.Contains(n.Held, name) && !slices.Contains(drop, name) {
			return nil, nil, errclass.Unsupported.Errorf("capabilities: this node does not hold %s, so it cannot grant it", name)
		}
	}

	for _, name := range n.Held {
		inBase := slices.Contains(add, allCapabilities) || slices.Contains(defaultCapabilities, name)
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

// canonical accepts names in any case, with or without CAP_, as manifests spell them.
func canonical(field string, names []string) ([]string, error) {
	spelled := make([]string, len(names))
	for i, name := range names {
		spelled[i] = "CAP_" + strings.TrimPrefix(strings.ToUpper(name), "CAP_")
		if spelled[i] != allCapabilities && !slices.Contains(cap.Known(), spelled[i]) {
			return nil, errclass.Invalid.Errorf("capabilities.%s has %q, which is not a capability", field, name)
		}
	}
	return spelled, nil
}
