package runtime

import (
	"fmt"
	"math"
	"strings"

	"github.com/criserver/criserver/internal/errclass"
)

const pingGroups = "net.ipv4.ping_group_range"

// defaultSysctls let an unprivileged process ping and bind low ports, as under Docker and containerd 2.
func (v *podView) defaultSysctls() map[string]string {
	return map[string]string{"net.ipv4.ip_unprivileged_port_start": "0", pingGroups: v.hostGroups(0, math.MaxInt32)}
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
			return "1 0" // No group.
		}
		first, last = first+mapping.GetHostId(), last+mapping.GetHostId()
	}
	return fmt.Sprint(first, last)
}
