// Package runtime is CRI's RuntimeService: the pod and container state machines, over a backend.
//
// Reads come from immutable snapshots in memory. A writer locks one object, pod before container, and
// saves its intent before each side effect, so that recovery can finish or undo it. Package lifecycle
// has those steps, once for both kinds of object. This package has what each call does between them.
package runtime

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/image"
	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/connection"
	"github.com/criserver/criserver/internal/cridockerd"
	"github.com/criserver/criserver/internal/crilog"
	"github.com/criserver/criserver/internal/host/stats"
	"github.com/criserver/criserver/internal/lifecycle"
	"github.com/criserver/criserver/internal/nri"
	"github.com/criserver/criserver/internal/spec"
	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/metrics"
	"github.com/criserver/criserver/network"
	"github.com/criserver/criserver/proto/statev1"
	"github.com/criserver/criserver/streaming"
)

// Options wires a Service.
type Options struct {
	Backend backend.Backend
	// Link is the state of the connection to the daemon, which the image service shares.
	Link    *connection.State
	Store   *state.Store
	Images  *image.Service
	CNI     *network.CNI
	Streams *streaming.Server
	Logs    *crilog.Manager
	Stats   *stats.Collector
	Metrics *metrics.Metrics

	// RunDir holds what a reboot ends: pinned namespaces and shared memory. No other server uses it.
	RunDir string
	// CgroupDriver is empty when the operator has not chosen one.
	CgroupDriver           string
	AlwaysPause            bool
	CreateMissingHostPaths bool
	// CreateHostPathsUnder lists the trees in which a missing host path is made even without CreateMissingHostPaths.
	CreateHostPathsUnder []string
	Containers           spec.Settings
	// NoUnprivilegedPorts and NoUnprivilegedPing leave a pod with the kernel's defaults, under which those take a capability.
	NoUnprivilegedPorts, NoUnprivilegedPing bool
	// CNIConfTemplate, if set, is written into an empty CNIConfDir once the pod CIDRs are known.
	CNIConfTemplate, CNIConfDir string
	// LatePause gives a pod that has no pause container one once it runs, for kubelet's cAdvisor.
	LatePause bool
	// PrimeCgroupLock shortens each start by the kernel's wait for its cgroup lock.
	PrimeCgroupLock bool
	// AllowOtherCRI keeps the runtime ready beside another CRI server's pods.
	AllowOtherCRI bool
	// OtherDaemon names the pod containers that run on the daemon which is not the backend's. It may be nil.
	OtherDaemon func(context.Context) ([]string, error)
	// CRIDockerd is needed where pods are adopted, or ever were. AdoptPods needs a backend.Adopter.
	CRIDockerd *cridockerd.Node
	AdoptPods  bool
	// NRISocket switches NRI on.
	NRISocket string
	// CDISpecDirs describe the devices that NRI plugins add.
	CDISpecDirs []string
	Version     string
}

// Service implements CRI's RuntimeService.
type Service struct {
	runtimeapi.UnimplementedRuntimeServiceServer

	options  Options
	backend  backend.Backend
	traits   backend.Traits
	daemon   *connection.State
	store    *state.Store
	system   system
	resolver *spec.Resolver
	sandbox  sandboxer

	runner     *lifecycle.Runner
	pods       *lifecycle.Table[*statev1.Pod, *podView, *pod]
	containers *lifecycle.Table[*statev1.Container, *containerView, *container]
	node       node
	events     events
	starts     *startTraffic
	// execsInUse holds the markers of the commands that a call is running.
	execsInUse sync.Map
	// otherPods names the running containers of another CRI server.
	otherPods atomic.Pointer[[]string]
	adoption  adoption

	// plugins and specEditor are nil unless NRI is on.
	plugins    *nri.Plugins
	specEditor backend.SpecEditor

	// connecting keeps a probe of the daemon with former handlers from overwriting one with new handlers.
	connecting lifecycle.Lock

	// reconciling guards the fields below, and keeps the reconciles of two connections apart.
	reconciling lifecycle.Lock
	lost        lostRecords
	// reconciled is set by the first reconcile, before which no call has been let in.
	reconciled atomic.Bool
}

// New loads the state and resumes the logs. It does not need the daemon.
func New(options Options) (*Service, error) {
	system, err := realSystem(options)
	if err != nil {
		return nil, err
	}
	return newService(options, system)
}

func newService(options Options, system system) (*Service, error) {
	s := &Service{
		options: options, backend: options.Backend, traits: options.Backend.Traits(), daemon: options.Link, store: options.Store,
		system: system, runner: lifecycle.NewRunner(options.Link), connecting: lifecycle.NewLock(), reconciling: lifecycle.NewLock(), starts: newStartTraffic(),
	}
	s.sandbox = newSandboxer(s)
	s.pods = lifecycle.NewTable(lifecycle.Kind[*statev1.Pod, *podView, *pod]{
		Noun: "pod sandbox", Records: system.pods, ViewOf: viewPod,
		Commit: s.commitPod, Settle: s.settlePod, Teardown: s.teardownPod, Removed: s.podRemoved,
	}, s.runner)
	s.containers = lifecycle.NewTable(lifecycle.Kind[*statev1.Container, *containerView, *container]{
		Noun: "container", Records: system.containers, ViewOf: viewContainer,
		Commit: s.commitContainer, Settle: s.settleContainer, Teardown: s.teardownContainer, Removed: s.containerRemoved,
	}, s.runner)

	var err error
	s.resolver, err = spec.NewResolver(spec.Options{
		DaemonName: s.traits.Name, Facts: s.daemon.Facts, Images: options.Images, ImageFiles: s.backend,
		CreateMissingHostPaths: options.CreateMissingHostPaths, CreateHostPathsUnder: options.CreateHostPathsUnder,
		Settings: options.Containers,
	})
	if err != nil {
		return nil, err
	}
	if options.NRISocket != "" {
		if err := s.enablePlugins(); err != nil {
			return nil, err
		}
	}
	if err := s.load(); err != nil {
		return nil, err
	}
	return s, nil
}

func now() int64 { return time.Now().UnixNano() }
