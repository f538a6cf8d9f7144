package runtime

import (
	"net/netip"
	"slices"

	"github.com/sirupsen/logrus"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// withUsablePorts returns config without the host ports whose host_ip is not an address, which Kubernetes
// does not check. The pod then runs with those ports closed. Leaving out only the address would open them on all.
func withUsablePorts(config *runtimeapi.PodSandboxConfig) *runtimeapi.PodSandboxConfig {
	config = proto.CloneOf(config)
	config.PortMappings = slices.DeleteFunc(config.PortMappings, func(port *runtimeapi.PortMapping) bool {
		if _, err := netip.ParseAddr(port.GetHostIp()); err == nil || port.GetHostIp() == "" || port.GetHostPort() == 0 {
			return false
		}
		logrus.WithFields(logrus.Fields{"pod": config.GetMetadata().GetName(), "namespace": config.GetMetadata().GetNamespace()}).
			Warnf("Not opening host port %d: its host_ip %.256q is not an IP address", port.GetHostPort(), port.GetHostIp())
		return true
	})
	return config
}
