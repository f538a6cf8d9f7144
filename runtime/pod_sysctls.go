package runtime

import (
	"fmt"
	"maps"
	"math"
	"strings"

	"github.com/criserver/criserver/internal/errclass"
)

const (
	firstOpenPort = "net.ipv4.ip_unprivileged_port_start"
	pingGroups    = "net.ipv4.ping_group_range"
	noGroups      = "1 0"
)

// defaultSysctls let an unprivileged process ping and bind low ports, as under Docker and containerd 2.
// Where that is switched off they hold the kernel's defaults, because Docker allows both by itself
// (withCommonOptions in moby's daemon/oci_linux.go).
func (s *Service) defaultSysctls(v *podView) map[string]string {
	sysctls := map[string]string{firstOpenPort: "0", pingGroups: v.hostGroups(0, math.MaxInt32)}
	if s.options.NoUnprivilegedPorts {
		sysctls[firstOpenPort] = "1024"
	}
	if s.options.NoUnprivilegedPing {
		sysctls[pingGroups] = noGroups
	}
	return sysctls
}

// guestSysctls are for a sandboxed runtime, whose kernel our own writes do not reach.
func (s *Service) guestSysctls(v *podView) map[string]string {
	sysctls := map[string]string{}
	if v.paths().Net != "" {
		sysctls = s.defaultSysctls(v)
	}
	if v.paths().User != "" {
		delete(sysctls, pingGroups) // Ours is in the host's IDs, which mean nothing inside. containerd's plugin omits it too.
	}
	asked := v.GetConfig().GetLinux().GetSysctls()
	for name := range asked {
		delete(sysctls, strings.ReplaceAll(name, "/", "."))
	}
	maps.Copy(sysctls, asked)
	return sysctls
}

// askedSysctls returns the request's sysctls as we must write them from outside the pod.
func (v *podView) askedSysctls() (map[string]string, error) {
	sysctls := map[string]string{}
	for name, value := range v.GetConfig().GetLinux().GetSysctls() {
		switch dotted := strings.ReplaceAll(name, "/", "."); {
		case dotted == "kernel.domainname" && v.paths().UTS == "":
			// The containers do not share a UTS namespace, and the daemon sets it in each.
		case dotted == pingGroups && v.paths().User != "" && value != "":
			var first, last uint32
			if _, err := fmt.Sscan(value, &first, &last); err != nil {
				return nil, errclass.Invalid.Errorf("sysctl %q takes two group IDs, not %q", name, value)
			}
			sysctls[name] = v.hostGroups(first, last)
		default:
			sysctls[name] = value
		}
	}
	return sysctls, nil
}

// hostGroups writes a range of the pod's groups as the host's, which is how the kernel reads our write.
func (v *podView) hostGroups(first, last uint32) string {
	if v.paths().User != "" {
		mapping := v.security().GetNamespaceOptions().GetUsernsOptions().GetGids()[0]
		if last = min(last, mapping.GetLength()-1); first > last {
			return noGroups
		}
		first, last = first+mapping.GetHostId(), last+mapping.GetHostId()
	}
	return fmt.Sprint(first, last)
}
