package network

import (
	"encoding/json"
	"net"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/sirupsen/logrus"
	"k8s.io/apimachinery/pkg/api/resource"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
)

const (
	podInterface = "eth0"

	ingressAnnotation = "kubernetes.io/ingress-bandwidth"
	egressAnnotation  = "kubernetes.io/egress-bandwidth"
	minRate, maxRate  = 1e3, 1e15
	// Kubernetes has no setting for the burst. This is what containerd's plugin passes (internal/cri/server/sandbox_run.go).
	burstBits = 1<<32 - 1

	// ownerCapability marks our attachments in libcni's cache. No plugin declares it, so none is sent it.
	ownerCapability = "io.criserver.owner"
)

// Attachment is all that an ADD is made from, so that its DEL can repeat it whatever has changed since.
type Attachment struct {
	// Config is the whole configuration list.
	Config                  []byte
	PodID, NetNS, Interface string
	Args                    [][2]string
	// Capabilities is a JSON object of capability arguments.
	Capabilities []byte
}

type capabilities struct {
	Owner        string            `json:"io.criserver.owner"`
	PortMappings []portMapping     `json:"portMappings,omitempty"`
	Bandwidth    bandwidth         `json:"bandwidth,omitzero"`
	IPRanges     [][]ipRange       `json:"ipRanges,omitempty"`
	DNS          *dns              `json:"dns,omitempty"`
	Annotations  map[string]string `json:"io.kubernetes.cri.pod-annotations,omitempty"`
	CgroupPath   string            `json:"cgroupPath,omitempty"`
}

type portMapping struct {
	HostPort      int32  `json:"hostPort"`
	ContainerPort int32  `json:"containerPort"`
	Protocol      string `json:"protocol"`
	HostIP        string `json:"hostIP,omitempty"`
}

type bandwidth struct {
	IngressRate  int64 `json:"ingressRate,omitempty"`
	IngressBurst int64 `json:"ingressBurst,omitempty"`
	EgressRate   int64 `json:"egressRate,omitempty"`
	EgressBurst  int64 `json:"egressBurst,omitempty"`
}

type ipRange struct {
	Subnet string `json:"subnet"`
}

type dns struct {
	Servers  []string `json:"servers,omitempty"`
	Searches []string `json:"searches,omitempty"`
	Options  []string `json:"options,omitempty"`
}

// Plan validates a pod's network settings and freezes them with the present configuration. It runs no plugin.
func (c *CNI) Plan(podID, netNS string, config *runtimeapi.PodSandboxConfig, podCIDRs []string, cgroupPath string) (*Attachment, error) {
	wanted := capabilities{Owner: c.options.Owner, CgroupPath: cgroupPath}
	var err error
	if wanted.PortMappings, err = portMappings(podID, config.GetPortMappings()); err != nil {
		return nil, err
	}
	if wanted.Bandwidth, err = podBandwidth(config.GetAnnotations()); err != nil {
		return nil, err
	}
	for _, cidr := range podCIDRs {
		wanted.IPRanges = append(wanted.IPRanges, []ipRange{{Subnet: cidr}})
	}
	if given := config.GetDnsConfig(); given != nil {
		wanted.DNS = &dns{Servers: given.GetServers(), Searches: given.GetSearches(), Options: given.GetOptions()}
	}

	current := c.reload()
	if current.err != nil {
		return nil, errclass.WrongState.Errorf("the pod network is not ready: %w", current.err)
	}
	// Annotations can be large, and would be stored twice more for nothing.
	if declares(current.list, "io.kubernetes.cri.pod-annotations") {
		wanted.Annotations = config.GetAnnotations()
	}
	// These are not refused, because some networks, such as Cilium, read them from the API server.
	for capability, asked := range map[string]bool{"portMappings": len(wanted.PortMappings) > 0, "bandwidth": wanted.Bandwidth != bandwidth{}} {
		if asked && !declares(current.list, capability) {
			logrus.WithField("pod", podID).Warnf("the pod needs the CNI capability %s, which no plugin in %s declares", capability, current.file)
		}
	}
	encoded, err := json.Marshal(wanted)
	if err != nil {
		return nil, err
	}
	return &Attachment{
		Config:       current.list.Bytes,
		PodID:        podID,
		NetNS:        netNS,
		Interface:    podInterface,
		Args:         podArgs(podID, config.GetMetadata()),
		Capabilities: encoded,
	}, nil
}

// CNI_ARGS has no quoting, so a separator in a name would start another argument.
var argEscaper = strings.NewReplacer(";", "%3B", "=", "%3D", "\x00", "%00")

func podArgs(podID string, metadata *runtimeapi.PodSandboxMetadata) [][2]string {
	return [][2]string{
		{"IgnoreUnknown", "1"},
		{"K8S_POD_NAMESPACE", argEscaper.Replace(metadata.GetNamespace())},
		{"K8S_POD_NAME", argEscaper.Replace(metadata.GetName())},
		{"K8S_POD_INFRA_CONTAINER_ID", argEscaper.Replace(podID)},
		{"K8S_POD_UID", argEscaper.Replace(metadata.GetUid())},
	}
}

func declares(list *libcni.NetworkConfigList, capability string) bool {
	return slices.ContainsFunc(list.Plugins, func(plugin *libcni.PluginConfig) bool { return plugin.Network.Capabilities[capability] })
}

func portMappings(podID string, given []*runtimeapi.PortMapping) ([]portMapping, error) {
	var mappings []portMapping
	for i, mapping := range given {
		if mapping.GetHostPort() == 0 {
			continue
		}
		protocol, known := runtimeapi.Protocol_name[int32(mapping.GetProtocol())]
		switch {
		case !isPort(mapping.GetHostPort()):
			return nil, errclass.Invalid.Errorf("port_mappings[%d].host_port %d is not from 0 to 65535", i, mapping.GetHostPort())
		case !isPort(mapping.GetContainerPort()):
			return nil, errclass.Invalid.Errorf("port_mappings[%d].container_port %d is not from 1 to 65535", i, mapping.GetContainerPort())
		case !known:
			return nil, errclass.Invalid.Errorf("port_mappings[%d].protocol %d is not TCP, UDP or SCTP", i, mapping.GetProtocol())
		case mapping.GetHostIp() != "" && net.ParseIP(mapping.GetHostIp()) == nil:
			// Kubernetes does not check hostIP. Without it, the port would open on every address.
			logrus.WithField("pod", podID).Warnf("host port %d is not mapped, because port_mappings[%d].host_ip %q is not an IP address", mapping.GetHostPort(), i, mapping.GetHostIp())
			continue
		}
		mappings = append(mappings, portMapping{
			HostPort:      mapping.GetHostPort(),
			ContainerPort: mapping.GetContainerPort(),
			Protocol:      strings.ToLower(protocol),
			HostIP:        mapping.GetHostIp(),
		})
	}
	return mappings, nil
}

func isPort(port int32) bool { return port > 0 && port <= 65535 }

func podBandwidth(annotations map[string]string) (limits bandwidth, err error) {
	if limits.IngressRate, limits.IngressBurst, err = rateLimit(annotations, ingressAnnotation); err != nil {
		return bandwidth{}, err
	}
	limits.EgressRate, limits.EgressBurst, err = rateLimit(annotations, egressAnnotation)
	return limits, err
}

func rateLimit(annotations map[string]string, key string) (rate, burst int64, err error) {
	text, set := annotations[key]
	if !set {
		return 0, 0, nil
	}
	invalid := errclass.Invalid.Errorf("annotation %s: %q is not a rate from 1k to 1P bits a second, such as 10M", key, text)
	// Arithmetic on a quantity such as 1e999999999 would take hours.
	if _, exponent, _ := strings.Cut(strings.ToLower(text), "e"); len(strings.TrimLeft(exponent, "+-0")) > 3 || len(text) > 1024 {
		return 0, 0, invalid
	}
	quantity, err := resource.ParseQuantity(text)
	// A fraction is rounded up.
	if err != nil || quantity.CmpInt64(minRate-1) <= 0 || quantity.CmpInt64(maxRate) > 0 {
		return 0, 0, invalid
	}
	return quantity.Value(), burstBits, nil
}
