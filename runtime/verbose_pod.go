package runtime

import (
	"context"
	"encoding/json"
	"net"

	"github.com/containernetworking/cni/pkg/types"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/proto/statev1"
)

type podInfo struct {
	PID          int64                        `json:"pid"`
	Phase        string                       `json:"phase"`
	Namespaces   namespaceInfo                `json:"namespaces"`
	CgroupParent string                       `json:"cgroupParent,omitempty"`
	Config       *runtimeapi.PodSandboxConfig `json:"config"`
	// Image is the pause container's, and empty while the pod has none.
	Image     string          `json:"image,omitempty"`
	CNIConfig json.RawMessage `json:"cniConfig,omitempty"`
	CNIResult *cniResult      `json:"cniResult,omitempty"`
	CNIError  string          `json:"cniError,omitempty"`
	Rebuilt   bool            `json:"recordWasLost,omitempty"`
	daemonInfo
}

func (s *Service) podInfo(ctx context.Context, p *pod, v *podView) podInfo {
	info := podInfo{
		PID: p.anyProcess(v), Phase: v.GetPhase().String(), Namespaces: namespaceInfo(v.paths()), CgroupParent: v.GetCgroupParent(),
		Config: v.GetConfig(), CNIConfig: v.GetAttachment().GetConfig(), Rebuilt: v.GetRebuilt(),
	}
	if v.GetPauseId() != "" {
		info.daemonInfo = s.describe(ctx, v, s.pauseRef(v))
	} else {
		info.daemonInfo = s.describeWithoutPause(v)
	}
	info.Image = info.image
	var err error
	if info.CNIResult, err = s.cniResult(v); err != nil {
		info.CNIError = err.Error()
	}
	return info
}

// anyProcess returns a process in the pod's namespaces, or zero. A broken pod's pause process may have ended.
func (p *pod) anyProcess(v *podView) int64 {
	if v.GetPausePid() != 0 && v.GetPhase() == statev1.Pod_READY {
		return v.GetPausePid()
	}
	for _, c := range p.containers() {
		if running := c.View(); running.running() {
			return running.GetPid()
		}
	}
	return 0
}

// describeWithoutPause gives the part of a pause container's spec that belongs to the pod.
func (s *Service) describeWithoutPause(v *podView) daemonInfo {
	spec := &specs.Spec{Version: specs.Version, Hostname: v.GetHostname(), Linux: &specs.Linux{}}
	paths := v.paths()
	showNamespace(spec, specs.UserNamespace, paths.User)
	showNamespace(spec, specs.NetworkNamespace, paths.Net)
	showNamespace(spec, specs.IPCNamespace, paths.IPC)
	showNamespace(spec, specs.UTSNamespace, paths.UTS)
	info := daemonInfo{RuntimeSpec: spec, SpecIsPartial: true}
	handler, _ := s.handlerOf(v) // Its error is about new containers.
	info.RuntimeType, info.Snapshotter = handler.Runtime.Type, handler.Runtime.Snapshotter
	return info
}

// cniResult has the JSON form of Result in containerd's go-cni, and not that of the CNI specification.
type cniResult struct {
	Interfaces map[string]*cniInterface
	DNS        []types.DNS
	Routes     []*types.Route
}

type cniInterface struct {
	IPConfigs                       []cniAddress
	Mac, Sandbox, PciID, SocketPath string
}

type cniAddress struct{ IP, Gateway net.IP }

// cniResult is nil for a pod that is not attached to a network.
func (s *Service) cniResult(v *podView) (*cniResult, error) {
	if len(v.GetAttachment().GetConfig()) == 0 {
		return nil, nil
	}
	answer, err := s.system.cni.Result(v.attachment())
	if err != nil || answer == nil {
		return nil, err
	}
	own := v.GetAttachment().GetInterface()
	result := &cniResult{Interfaces: map[string]*cniInterface{own: {}}, DNS: []types.DNS{answer.DNS}, Routes: answer.Routes}
	names := map[int]string{}
	for i, link := range answer.Interfaces {
		if link != nil {
			names[i] = link.Name
			result.Interfaces[link.Name] = &cniInterface{Mac: link.Mac, Sandbox: link.Sandbox, PciID: link.PciID, SocketPath: link.SocketPath}
		}
	}
	for _, ip := range answer.IPs {
		if ip == nil {
			continue
		}
		// Some plugins tie an address to no interface.
		link := result.Interfaces[own]
		if ip.Interface != nil && names[*ip.Interface] != "" {
			link = result.Interfaces[names[*ip.Interface]]
		}
		link.IPConfigs = append(link.IPConfigs, cniAddress{IP: ip.Address.IP, Gateway: ip.Gateway})
	}
	return result, nil
}
