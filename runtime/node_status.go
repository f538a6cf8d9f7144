package runtime

import (
	"cmp"
	"context"
	"maps"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
)

const (
	// kubeletAPIVersion is the constant that every CRI v1 server answers with.
	kubeletAPIVersion = "0.1.0"
	criVersion        = "v1"
)

// Version answers from saved facts while the daemon is away.
func (s *Service) Version(context.Context, *runtimeapi.VersionRequest) (*runtimeapi.VersionResponse, error) {
	return &runtimeapi.VersionResponse{
		Version: kubeletAPIVersion, RuntimeApiVersion: criVersion, RuntimeName: s.traits.Name,
		// kubelet refuses an empty version, and parses this one as semantic.
		RuntimeVersion: cmp.Or(s.node.saved.Load().GetDaemonVersion(), "0.0.0-unknown"),
	}, nil
}

// Ready returns the reason why pods cannot run, leaving the network aside.
func (s *Service) Ready() error {
	_, err := s.readiness()
	return err
}

func (s *Service) readiness() (reason string, err error) {
	if err := s.adoption.waiting.Load(); err != nil {
		return reasonOtherPods, *err
	}
	if err := s.daemon.Err(); err != nil {
		return "DaemonUnavailable", err
	}
	if err := s.otherPodsError(); err != nil {
		return reasonOtherPods, err
	}
	return "", nil
}

// Status reports trouble as a false condition, never as an error.
func (s *Service) Status(ctx context.Context, request *runtimeapi.StatusRequest) (*runtimeapi.StatusResponse, error) {
	saved := s.node.saved.Load()
	reason, err := s.readiness()
	response := &runtimeapi.StatusResponse{
		Status: &runtimeapi.RuntimeStatus{Conditions: []*runtimeapi.RuntimeCondition{
			condition(runtimeapi.RuntimeReady, reason, err),
			condition(runtimeapi.NetworkReady, "NetworkPluginNotReady", s.system.cni.Ready()),
		}},
		RuntimeHandlers: saved.GetHandlers(), Features: saved.GetFeatures(),
	}
	if s.plugins.Running() {
		// This is no reason for RuntimeReady to be false, which would have the node's running pods evicted.
		response.Status.Conditions = append(response.Status.Conditions, condition("NRIReady", "NRISocketUnavailable", s.plugins.Reachable()))
	}
	if !request.GetVerbose() {
		return response, nil
	}
	facts := s.daemon.Facts()
	response.Info, err = verbose("criserver", nodeInfo{
		Version: s.options.Version, Backend: s.traits.Name, DaemonVersion: saved.GetDaemonVersion(), DaemonAPIVersion: saved.GetDaemonApiVersion(),
		KeepsContainers: facts.KeepsContainers, Lacks: facts.Lacks, CgroupDriver: saved.GetCgroupDriver(), CgroupV2: s.resolver.Limits.Unified,
		Swap: s.resolver.Limits.Swap, Hugepages: s.resolver.Limits.Hugepages, AppArmor: s.resolver.Confine.AppArmor, NRI: s.plugins != nil,
		RootDir: s.store.Root(), ImageDir: facts.ImageDir, LayerDir: facts.LayerDir, PodCIDRs: saved.GetPodCidrs(),
	})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, describeLimit)
	defer cancel()
	config, err := verbose("config", pluginConfig{SandboxImage: s.options.Images.PauseName(ctx)})
	maps.Copy(response.Info, config)
	return response, err
}

// pluginConfig is the part of the configuration of containerd's CRI plugin that others read. kubeadm compares
// this image with its own (SandboxImage, in its app/util/runtime/runtime.go).
type pluginConfig struct {
	SandboxImage string `json:"sandboxImage"`
}

func condition(kind, reason string, err error) *runtimeapi.RuntimeCondition {
	if err == nil {
		return &runtimeapi.RuntimeCondition{Type: kind, Status: true}
	}
	return &runtimeapi.RuntimeCondition{Type: kind, Reason: reason, Message: strings.ToValidUTF8(err.Error(), "\uFFFD")}
}

type nodeInfo struct {
	Version          string   `json:"version"`
	Backend          string   `json:"backend"`
	DaemonVersion    string   `json:"daemonVersion"`
	DaemonAPIVersion string   `json:"daemonAPIVersion"`
	KeepsContainers  bool     `json:"containersOutliveDaemon"`
	Lacks            []string `json:"daemonLacks,omitempty"`
	CgroupDriver     string   `json:"cgroupDriver"`
	CgroupV2         bool     `json:"cgroupV2"`
	Swap             bool     `json:"swapAccounting"`
	Hugepages        bool     `json:"hugepages"`
	AppArmor         bool     `json:"appArmor"`
	NRI              bool     `json:"nri"`
	RootDir          string   `json:"rootDirectory"`
	ImageDir         string   `json:"imageDirectory"`
	LayerDir         string   `json:"layerDirectory"`
	PodCIDRs         []string `json:"podCIDRs,omitempty"`
}

var errNoCheckpoints = errclass.Unsupported.Errorf("criserver cannot checkpoint or restore")

// CheckpointContainer is refused.
func (*Service) CheckpointContainer(context.Context, *runtimeapi.CheckpointContainerRequest) (*runtimeapi.CheckpointContainerResponse, error) {
	return nil, errNoCheckpoints
}

// CheckpointPod is refused.
func (*Service) CheckpointPod(context.Context, *runtimeapi.CheckpointPodRequest) (*runtimeapi.CheckpointPodResponse, error) {
	return nil, errNoCheckpoints
}

// RestorePod is refused.
func (*Service) RestorePod(context.Context, *runtimeapi.RestorePodRequest) (*runtimeapi.RestorePodResponse, error) {
	return nil, errNoCheckpoints
}
