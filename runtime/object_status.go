package runtime

import (
	"context"
	"encoding/json"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

// describeLimit bounds the one daemon call that a status can make, which only verbose does.
const describeLimit = 2 * time.Second

// PodSandboxStatus returns a pod's status with those of its containers, as evented PLEG needs.
func (s *Service) PodSandboxStatus(ctx context.Context, request *runtimeapi.PodSandboxStatusRequest) (*runtimeapi.PodSandboxStatusResponse, error) {
	p, err := s.findPod(request.GetPodSandboxId())
	if err != nil {
		return nil, err
	}
	// kubelet keeps the newer of two snapshots, so the time must not be later than what it dates.
	taken := now()
	v := p.View()
	response := &runtimeapi.PodSandboxStatusResponse{Status: v.status, ContainersStatuses: p.containerStatuses(), Timestamp: taken}
	if request.GetVerbose() {
		response.Info, err = verbose("info", s.podInfo(ctx, v))
	}
	return response, err
}

// ContainerStatus returns a container's status.
func (s *Service) ContainerStatus(ctx context.Context, request *runtimeapi.ContainerStatusRequest) (*runtimeapi.ContainerStatusResponse, error) {
	c, err := s.findContainer(request.GetContainerId())
	if err != nil {
		return nil, err
	}
	v := c.View()
	response := &runtimeapi.ContainerStatusResponse{Status: v.status}
	if request.GetVerbose() {
		pod := c.pod.View()
		response.Info, err = verbose("info", containerInfo{
			SandboxID: v.GetPodId(), PID: v.GetPid(), RuntimeHandler: pod.GetHandler(), Namespaces: namespaceInfoOf(pod),
			LayerDir: v.GetLayerDir(), daemonInfo: s.describe(ctx, s.ref(c)),
		})
	}
	return response, err
}

func (p *pod) containerStatuses() []*runtimeapi.ContainerStatus {
	var statuses []*runtimeapi.ContainerStatus
	for _, c := range p.containers() {
		if v := c.View(); v.Visible() {
			statuses = append(statuses, v.status)
		}
	}
	return statuses
}

type podInfo struct {
	// PID is the pause container's, and zero for a pod that has none.
	PID          int64                        `json:"pid"`
	Phase        string                       `json:"phase"`
	Namespaces   namespaceInfo                `json:"namespaces"`
	CgroupParent string                       `json:"cgroupParent,omitempty"`
	Config       *runtimeapi.PodSandboxConfig `json:"config"`
	CNIConfig    json.RawMessage              `json:"cniConfig,omitempty"`
	Rebuilt      bool                         `json:"recordWasLost,omitempty"`
	daemonInfo
}

type containerInfo struct {
	SandboxID      string        `json:"sandboxID"`
	PID            int64         `json:"pid"`
	RuntimeHandler string        `json:"runtimeHandler"`
	Namespaces     namespaceInfo `json:"namespaces"`
	LayerDir       string        `json:"writableLayer,omitempty"`
	daemonInfo
}

type namespaceInfo struct {
	Net  string `json:"net,omitempty"`
	IPC  string `json:"ipc,omitempty"`
	UTS  string `json:"uts,omitempty"`
	User string `json:"user,omitempty"`
}

type daemonInfo struct {
	// RuntimeSpec stands where tools that know containerd's plugin look for it.
	RuntimeSpec json.RawMessage `json:"runtimeSpec,omitempty"`
	Daemon      json.RawMessage `json:"daemon,omitempty"`
	DaemonError string          `json:"daemonError,omitempty"`
}

func namespaceInfoOf(v *podView) namespaceInfo { return namespaceInfo(v.paths()) }

func (s *Service) podInfo(ctx context.Context, v *podView) podInfo {
	info := podInfo{
		PID: v.GetPausePid(), Phase: v.GetPhase().String(), Namespaces: namespaceInfoOf(v), CgroupParent: v.GetCgroupParent(),
		Config: v.GetConfig(), CNIConfig: v.GetAttachment().GetConfig(), Rebuilt: v.GetRebuilt(),
	}
	if v.GetPauseId() != "" {
		info.daemonInfo = s.describe(ctx, s.pauseRef(v))
	}
	return info
}

func (s *Service) describe(ctx context.Context, ref backend.Ref) daemonInfo {
	ctx, cancel := context.WithTimeout(ctx, describeLimit)
	defer cancel()
	var fields map[string]json.RawMessage
	described, err := s.backend.Describe(ctx, ref)
	if err == nil {
		err = json.Unmarshal(described, &fields)
	}
	if err != nil {
		return daemonInfo{DaemonError: err.Error()}
	}
	info := daemonInfo{RuntimeSpec: fields["runtimeSpec"]}
	delete(fields, "runtimeSpec")
	info.Daemon, _ = json.Marshal(fields) // It has just been decoded.
	return info
}

// verbose encodes a status's info, whose values must be JSON.
func verbose[T podInfo | containerInfo | nodeInfo](key string, info T) (map[string]string, error) {
	encoded, err := json.Marshal(info)
	return map[string]string{key: string(encoded)}, err
}
