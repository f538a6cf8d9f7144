package runtime

import (
	"cmp"
	"context"
	"os"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/lifecycle"
	"github.com/criserver/criserver/internal/spec"
	"github.com/criserver/criserver/internal/spec/confine"
	"github.com/criserver/criserver/internal/spec/validate"
	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/network"
	"github.com/criserver/criserver/proto/statev1"
)

const nodeMode = runtimeapi.NamespaceMode_NODE

// RunPodSandbox makes a pod's namespaces, files and network.
func (s *Service) RunPodSandbox(ctx context.Context, request *runtimeapi.RunPodSandboxRequest) (*runtimeapi.RunPodSandboxResponse, error) {
	if err := s.admitPod(request); err != nil {
		return nil, err
	}
	name, digest := podName(request.GetConfig().GetMetadata()), digestOf(request)
	id, err := s.pods.Create(ctx, name, digest, func(ctx context.Context, attempt *lifecycle.Attempt) (*pod, error) {
		return s.buildPod(ctx, attempt, request, digest)
	})
	if err != nil {
		return nil, err
	}
	return &runtimeapi.RunPodSandboxResponse{PodSandboxId: id}, nil
}

// admitPod refuses, before any side effect, what is wrong or what this node cannot do.
func (s *Service) admitPod(request *runtimeapi.RunPodSandboxRequest) error {
	config := request.GetConfig()
	if err := validate.Pod(config); err != nil {
		return err
	}
	security := config.GetLinux().GetSecurityContext()
	options := security.GetNamespaceOptions()
	hostNetwork := options.GetNetwork() == nodeMode
	if err := network.ValidateSysctls(config.GetLinux().GetSysctls(), hostNetwork, options.GetIpc() == nodeMode); err != nil {
		return err
	}
	if _, err := s.resolver.Confine.Pause(security, confine.Labels{}); err != nil {
		return err
	}
	if err := s.daemon.Err(); err != nil {
		return err
	}
	if err := s.refuseSecondCopy(config.GetMetadata()); err != nil {
		return err
	}
	if _, err := s.resolver.Handler(request.GetRuntimeHandler(), config); err != nil || hostNetwork {
		return err
	}
	if err := s.system.cni.Ready(); err != nil {
		return errclass.WrongState.Errorf("the pod network is not ready: %w", err)
	}
	return nil
}

// buildPod runs with the name reserved. Then comes commitPod, or teardownPod as the undo. It takes no
// lock, since no one else can reach a hidden pod.
func (s *Service) buildPod(ctx context.Context, attempt *lifecycle.Attempt, request *runtimeapi.RunPodSandboxRequest, digest string) (*pod, error) {
	defer s.starts.begin()()
	record, err := s.podRecord(request, digest)
	if err != nil {
		return nil, err
	}
	p := newPod(record)
	if err := s.pods.Begin(attempt, p); err != nil {
		return nil, err
	}
	if err := s.writePodFiles(p.View()); err != nil {
		return nil, err
	}
	if err := s.sandbox.build(ctx, attempt, p); err != nil {
		return nil, err
	}
	attempt.Stage("waiting for NRI plugins")
	return p, s.plugins.RunPod(ctx, p.View().Pod, &p.knownToPlugins)
}

// podRecord decides everything that the first record must hold for an undo to be complete.
func (s *Service) podRecord(request *runtimeapi.RunPodSandboxRequest, digest string) (*statev1.Pod, error) {
	config, key := request.GetConfig(), state.NewKey()
	security := config.GetLinux().GetSecurityContext()
	nodeName, err := os.Hostname()
	if err != nil {
		return nil, err
	}
	handler, err := s.resolver.Handler(request.GetRuntimeHandler(), config) // A reload may have come since admitPod.
	if err != nil {
		return nil, err
	}
	record := &statev1.Pod{
		Key: key, CreatedAt: now(), BootId: s.system.bootID, Config: config, Handler: request.GetRuntimeHandler(), RequestDigest: digest,
		CgroupDriver: s.node.saved.Load().GetCgroupDriver(), Hostname: cmp.Or(config.GetHostname(), nodeName), Namespaces: s.ownNamespaces(key, config),
		Runtime: keepRuntime(handler),
	}
	s.sandbox.plan(record)
	if record.CgroupParent, err = spec.CgroupParent(record.CgroupDriver, config.GetLinux().GetCgroupParent()); err != nil {
		return nil, err
	}
	labels, err := s.resolver.Confine.SELinux.PodLabels(security.GetSelinuxOptions())
	record.ProcessLabel, record.MountLabel = labels.Process, labels.Mount
	return record, err
}

// ownNamespaces returns the paths of the namespaces that a pod does not share with the node.
func (s *Service) ownNamespaces(key string, config *runtimeapi.PodSandboxConfig) *statev1.Namespaces {
	paths, options := s.namespacePaths(key), config.GetLinux().GetSecurityContext().GetNamespaceOptions()
	if options.GetNetwork() == nodeMode {
		paths.Net = ""
		if config.GetHostname() == "" {
			paths.Uts = ""
		}
	}
	if options.GetIpc() == nodeMode {
		paths.Ipc = ""
	}
	if !validate.OwnUserNamespace(options) {
		paths.User = ""
	}
	return paths
}

func (s *Service) commitPod(_ context.Context, p *pod) error {
	if err := s.pods.Intend(p, func(r *statev1.Pod) { r.Phase = statev1.Pod_READY }); err != nil {
		return err
	}
	s.announcePodReady(p)
	if p.View().GetHasPause() {
		go s.checkPod(p) // An event of the pause container's death found no pod while this one was hidden.
	}
	return nil
}
