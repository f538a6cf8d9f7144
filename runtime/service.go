// Package runtime is CRI's RuntimeService: the pod and container state machines, over a backend.
//
// Reads come from immutable snapshots in memory. A writer locks one object, pod before container,
// and saves its intent before each side effect, so that recovery can finish or undo it.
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
	"github.com/criserver/criserver/internal/crilog"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/stats"
	"github.com/criserver/criserver/internal/lifecycle"
	"github.com/criserver/criserver/internal/nri"
	"github.com/criserver/criserver/internal/spec"
	"github.com/criserver/criserver/internal/spec/confine"
	"github.com/criserver/criserver/internal/spec/mounts"
	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/metrics"
	"github.com/criserver/criserver/network"
	"github.com/criserver/criserver/streaming"
)

const (
	// retryPatience is how long a finished create waits for its timed-out caller. kubelet retries after 10 to 15 s.
	retryPatience = 20 * time.Second
	// detachedLimit is how long work may outlive its caller, so that a hung daemon call frees its object in the end.
	detachedLimit = 10 * time.Minute
)

// Options wires a Service.
type Options struct {
	Backend backend.Backend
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
	// AllowOtherCRI keeps the runtime ready beside another CRI server's pods.
	AllowOtherCRI bool
	// NRISocket switches NRI on.
	NRISocket string
	// CDISpecDirs describe the devices that NRI plugins add.
	CDISpecDirs []string
	Version     string
}

// Service implements CRI's RuntimeService.
type Service struct {
	runtimeapi.UnimplementedRuntimeServiceServer

	options Options
	backend backend.Backend
	traits  backend.Traits
	link    *connection.State
	store   *state.Store

	bootID  string
	limits  spec.Limits
	confine confine.Node
	users   *spec.Users
	plugins *nri.Plugins
	node    node

	imageLinks     *mounts.ImageLinks
	registry       registry
	podNames       *lifecycle.Names
	containerNames *lifecycle.Names
	events         events
	// execsInUse holds the markers of the commands that a caller is waiting for.
	execsInUse sync.Map

	// session ends with the current connection. Unlike the link, it is open during the first reconcile.
	session atomic.Pointer[context.Context]
	// resync asks the supervisor for an early reconcile.
	resync    chan struct{}
	strangers atomic.Pointer[[]string]
	// reconciling guards unread, and keeps the reconciles of two connections apart.
	reconciling sync.Mutex
	unread      unread
	// reconciled is set by the first reconcile, before which no call has been let in.
	reconciled bool
}

// New loads the state and resumes the logs. It does not need the daemon.
func New(options Options) (*Service, error) {
	s := &Service{
		options: options, backend: options.Backend, traits: options.Backend.Traits(), link: options.Link, store: options.Store,
		limits:         spec.ProbeLimits(),
		users:          spec.NewUsers(options.Backend.Accounts),
		imageLinks:     mounts.NewImageLinks(options.Backend),
		podNames:       lifecycle.NewNames(retryPatience),
		containerNames: lifecycle.NewNames(retryPatience),
		resync:         make(chan struct{}, 1),
	}
	s.registry.init()

	var err error
	if s.confine, err = confine.Probe(); err != nil {
		return nil, err
	}
	if options.NRISocket != "" {
		if !s.traits.JoinsByPath {
			return nil, errclass.Unsupported.Errorf("--nri-socket needs --backend containerd: %s does not let us edit a container's OCI spec", s.traits.Name)
		}
		s.plugins = nri.New(options.NRISocket, options.Version, options.CDISpecDirs, nriHost{s})
	}
	if err := s.load(); err != nil {
		return nil, err
	}
	return s, nil
}

// detach runs work that must not stop halfway when its caller does. It still ends if the daemon goes away.
func (s *Service) detach(ctx context.Context, work func(context.Context) error) error {
	detached, cancel := context.WithCancel(connection.UnderWay(context.WithoutCancel(ctx)))
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		select {
		case <-detached.Done():
		case <-time.After(detachedLimit):
			cancel()
		}
	})()
	return s.link.Guard(detached, work)
}

// background runs work that no caller waits for, until the connection ends. Without a connection it
// does nothing, since the next reconcile makes up for it.
func (s *Service) background(work func(context.Context)) {
	session := s.session.Load()
	if session == nil {
		return
	}
	ctx, cancel := context.WithTimeout(*session, detachedLimit)
	defer cancel()
	work(ctx)
}

func now() int64 { return time.Now().UnixNano() }
