package runtime

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/sirupsen/logrus"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/spec"
	"github.com/criserver/criserver/proto/statev1"
)

// node holds the facts that kubelet needs in order to start, which outlive the connection and the process.
type node struct {
	saved atomic.Pointer[statev1.Node]
	// driverConflict is set while --cgroup-driver disagrees with the daemon.
	driverConflict atomic.Pointer[error]

	// writing orders changes. Readers do not take it.
	writing sync.Mutex
	unsaved bool
}

// changeNode applies a change even if it cannot be saved. The next change tries again.
func (s *Service) changeNode(change func(*statev1.Node)) error {
	s.node.writing.Lock()
	defer s.node.writing.Unlock()
	old := s.node.saved.Load()
	changed := proto.CloneOf(old)
	change(changed)
	if proto.Equal(old, changed) && !s.node.unsaved {
		return nil
	}
	s.node.saved.Store(changed)
	err := s.store.SaveNode(changed)
	s.node.unsaved = err != nil
	return err
}

// restoreNode takes up the saved facts.
func (s *Service) restoreNode(saved *statev1.Node) {
	if saved.GetBackend() != s.traits.Name {
		saved = &statev1.Node{PodCidrs: saved.GetPodCidrs()}
	}
	s.node.saved.Store(saved)
	facts := *s.daemon.Facts()
	facts.ImageDir, facts.LayerDir = cmp.Or(saved.GetImageDir(), facts.ImageDir), cmp.Or(saved.GetLayerDir(), facts.LayerDir)
	s.daemon.SetFacts(&facts)

	err := s.changeNode(func(n *statev1.Node) {
		n.Backend = s.traits.Name
		n.CgroupDriver = s.sandbox.cgroupDriver(n.CgroupDriver)
	})
	if err != nil {
		logrus.WithError(err).Error("Cannot save the facts about the node")
	}
	// kubelet does not repeat the CIDRs to a server that has restarted, perhaps with a template for the first time.
	if err := s.writeCNITemplate(saved.GetPodCidrs(), false); err != nil {
		logrus.WithError(err).Error("Cannot write the CNI configuration")
	}
}

// learn takes the facts of a daemon that has just answered.
func (s *Service) learn(facts *backend.Facts) error {
	if chosen := s.options.CgroupDriver; chosen != "" && facts.CgroupDriver != "" && chosen != facts.CgroupDriver {
		err := errclass.WrongState.Errorf("--cgroup-driver is %s, but %s uses %s (drop the flag, or change the daemon's)", chosen, s.traits.Name, facts.CgroupDriver)
		s.node.driverConflict.Store(&err)
		return err
	}
	s.node.driverConflict.Store(nil)
	if err := s.resolver.Confine.SELinux.CheckDaemon(facts); err != nil {
		return err
	}
	if s.options.Containers.IgnoreImageVolumes && facts.ForcesImageVolumes {
		logrus.Warn(spec.ImageVolumesForced)
	}
	s.warnOfPlugin(facts)
	logHandlerFaults(s.daemon.Facts(), facts)
	s.daemon.SetFacts(facts)
	err := s.changeNode(func(n *statev1.Node) {
		n.CgroupDriver = cmp.Or(facts.CgroupDriver, n.CgroupDriver)
		n.DaemonVersion, n.DaemonApiVersion, n.ImageDir, n.LayerDir = facts.Version, facts.APIVersion, facts.ImageDir, facts.LayerDir
		n.Features = &runtimeapi.RuntimeFeatures{
			SupplementalGroupsPolicy: true, MountOptions: facts.MountOptions, UserNamespacesHostNetwork: facts.UserNamespacesHostNetwork,
		}
		n.Handlers = nil
		for _, handler := range facts.Handlers {
			n.Handlers = append(n.Handlers, &runtimeapi.RuntimeHandler{Name: handler.Name, Features: &runtimeapi.RuntimeHandlerFeatures{
				RecursiveReadOnlyMounts: handler.RecursiveReadOnly, UserNamespaces: handler.UserNamespaces,
			}})
		}
	})
	if err != nil {
		logrus.WithError(err).Error("Cannot save the facts about the node")
	}
	return nil
}

// RuntimeConfig gives the cgroup driver. kubelet asks only once, so it is never guessed.
func (s *Service) RuntimeConfig(context.Context, *runtimeapi.RuntimeConfigRequest) (*runtimeapi.RuntimeConfigResponse, error) {
	if conflict := s.node.driverConflict.Load(); conflict != nil {
		return nil, *conflict
	}
	linux := &runtimeapi.LinuxRuntimeConfiguration{}
	switch cmp.Or(s.options.CgroupDriver, s.node.saved.Load().GetCgroupDriver()) {
	case backend.Systemd:
		linux.CgroupDriver = runtimeapi.CgroupDriver_SYSTEMD
	case backend.Cgroupfs:
		linux.CgroupDriver = runtimeapi.CgroupDriver_CGROUPFS
	default:
		return nil, errclass.Unavailable.Errorf("the cgroup driver is not known until %s has answered once (start it, or set --cgroup-driver)", s.traits.Name)
	}
	return &runtimeapi.RuntimeConfigResponse{Linux: linux}, nil
}

// UpdateRuntimeConfig saves the node's pod CIDRs, which CNI gets as ipRanges and through its template. An empty value changes nothing.
func (s *Service) UpdateRuntimeConfig(_ context.Context, request *runtimeapi.UpdateRuntimeConfigRequest) (*runtimeapi.UpdateRuntimeConfigResponse, error) {
	asked := request.GetRuntimeConfig().GetNetworkConfig().GetPodCidr()
	if asked == "" {
		return &runtimeapi.UpdateRuntimeConfigResponse{}, nil
	}
	var cidrs []string
	for text := range strings.SplitSeq(asked, ",") {
		prefix, err := netip.ParsePrefix(strings.TrimSpace(text))
		if err != nil {
			return nil, errclass.Invalid.Errorf("network_config.pod_cidr %q is not a CIDR such as 10.244.1.0/24", text)
		}
		cidrs = append(cidrs, prefix.Masked().String())
	}
	// The file comes first. If it fails, kubelet's retry must still count as a change.
	if err := s.writeCNITemplate(cidrs, !slices.Equal(cidrs, s.node.saved.Load().GetPodCidrs())); err != nil {
		return nil, err
	}
	return &runtimeapi.UpdateRuntimeConfigResponse{}, s.changeNode(func(n *statev1.Node) { n.PodCidrs = cidrs })
}
