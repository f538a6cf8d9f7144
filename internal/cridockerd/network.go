package cridockerd

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/cniresult"
	"github.com/criserver/criserver/proto/statev1"
)

const (
	podInterface = "eth0"
	// loopbackNetwork is a second ADD that cri-dockerd makes for every pod, under the same interface name.
	loopbackNetwork = "cni-loopback"
)

// readNetwork gives a pod the ADD that libcni cached for it, and its addresses. A pod that has ended
// and has none was detached. One that has ended with an ADD is broken: it holds its address until it is stopped.
func (n *Node) readNetwork(record *statev1.Pod) error {
	ready := record.GetPhase() == statev1.Pod_READY
	add, err := n.cachedAdd(record.GetId())
	switch {
	case err != nil:
		return err
	case add == nil && ready:
		return fmt.Errorf("%s has no CNI ADD for it, so its address and host ports could not be freed (check that cni-cache-dir is cri-dockerd's)", n.options.CNICacheDir)
	case add == nil:
		return nil
	}
	list, err := libcni.NetworkConfFromBytes(add.Config)
	if err != nil {
		return fmt.Errorf("the configuration of its cached CNI ADD is damaged: %w", err)
	} else if len(list.Plugins) == 0 {
		// kubenet calls one plugin, and sets host ports itself (cri-dockerd's network/kubenet/kubenet_linux.go).
		return fmt.Errorf("its network %q is no list of CNI plugins, as with kubenet, so its address and host ports could not be freed", add.Network)
	}
	capabilities, err := json.Marshal(add.CapabilityArgs)
	if err != nil {
		return err
	}
	record.Attachment = &statev1.Attachment{Config: add.Config, Interface: add.IfName, Capabilities: capabilities}
	for _, argument := range add.CniArgs {
		record.Attachment.Arguments = append(record.Attachment.Arguments, &statev1.Attachment_Argument{Name: argument[0], Value: argument[1]})
	}
	record.Config.PortMappings = portMappings(capabilities)
	record.Ips, err = n.addresses(list, add)
	if !ready {
		record.Phase = statev1.Pod_BROKEN
		return nil // Its DEL needs no address.
	}
	return err
}

// cachedAdd returns nil if there is none.
func (n *Node) cachedAdd(podID string) (*libcni.NetworkAttachment, error) {
	cached, err := n.cni.GetCachedAttachments(podID)
	if err != nil {
		return nil, fmt.Errorf("the CNI cache cannot be read: %w", err)
	}
	cached = slices.DeleteFunc(cached, func(add *libcni.NetworkAttachment) bool {
		return add.IfName != podInterface || add.Network == loopbackNetwork
	})
	if len(cached) == 0 {
		return nil, nil
	}
	if len(cached) > 1 {
		// A delegating plugin, such as Multus, may cache its own calls here. Only cri-dockerd's always has
		// this capability (buildCNIRuntimeConf in its network/cni/cni.go).
		cached = slices.DeleteFunc(cached, func(add *libcni.NetworkAttachment) bool { return add.CapabilityArgs["ipRanges"] == nil })
	}
	if len(cached) != 1 {
		return nil, fmt.Errorf("%s has several CNI ADDs for its %s, and does not show which was cri-dockerd's", n.options.CNICacheDir, podInterface)
	}
	return cached[0], nil
}

// addresses puts IPv4 first, as cri-dockerd does (GetPodIPs in its network/plugins.go), so the pod's own address stays the same.
func (n *Node) addresses(list *libcni.NetworkConfigList, add *libcni.NetworkAttachment) ([]string, error) {
	result, err := n.cni.GetNetworkListCachedResult(list, &libcni.RuntimeConf{ContainerID: add.ContainerID, IfName: add.IfName})
	if err != nil {
		return nil, fmt.Errorf("the result of its cached CNI ADD is damaged: %w", err)
	}
	if result == nil {
		return nil, fmt.Errorf("its cached CNI ADD to %q has no result", add.Network)
	}
	ips, err := cniresult.PodIPs(result, add.IfName)
	slices.SortStableFunc(ips, func(a, b string) int {
		return cmp.Compare(min(strings.Count(a, ":"), 1), min(strings.Count(b, ":"), 1))
	})
	return ips, err
}

// portMappings are only for a verbose status. DEL gets the capabilities as they were.
func portMappings(capabilities []byte) []*runtimeapi.PortMapping {
	var asked struct {
		PortMappings []struct {
			HostPort, ContainerPort int32
			Protocol, HostIP        string
		}
	}
	_ = json.Unmarshal(capabilities, &asked)
	var mappings []*runtimeapi.PortMapping
	for _, m := range asked.PortMappings {
		protocol := runtimeapi.Protocol(runtimeapi.Protocol_value[strings.ToUpper(m.Protocol)])
		mappings = append(mappings, &runtimeapi.PortMapping{HostPort: m.HostPort, ContainerPort: m.ContainerPort, Protocol: protocol, HostIp: m.HostIP})
	}
	return mappings
}
