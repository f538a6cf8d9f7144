package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/sirupsen/logrus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/image"
	"github.com/criserver/criserver/internal/backend/connection"
	"github.com/criserver/criserver/internal/config"
	"github.com/criserver/criserver/internal/crilog"
	"github.com/criserver/criserver/internal/host/stats"
	"github.com/criserver/criserver/internal/socket"
	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/metrics"
	"github.com/criserver/criserver/network"
	"github.com/criserver/criserver/runtime"
	"github.com/criserver/criserver/streaming"
)

// server is every part of a running criserver.
type server struct {
	loader *config.Loader
	// settings are those of the start. effective follows each reload.
	settings  *config.Config
	effective atomic.Pointer[config.Config]
	dirs      directories

	store           *state.Store
	criListeners    []net.Listener
	metricsListener net.Listener
	streams         *streaming.Server

	metrics *metrics.Metrics
	cni     *network.CNI
	stats   *stats.Collector
	images  *image.Service
	runtime *runtime.Service

	closers []func() error
}

// claim takes the state and every address first, so that a second server is refused before it changes anything.
func (s *server) claim(ctx context.Context) (err error) {
	if s.dirs, err = resolveDirectories(s.settings); err != nil {
		return err
	}
	if s.store, err = state.Open(s.dirs.root); err != nil {
		return err
	}
	s.closers = append(s.closers, s.store.Close)

	if err := s.listenCRI(ctx); err != nil {
		return err
	}
	if err := os.MkdirAll(s.dirs.run, 0o700); err != nil {
		return fmt.Errorf("run-directory: %w", err)
	}
	if s.streams, err = streaming.Listen(s.settings.StreamingAddress); err != nil {
		return fmt.Errorf("streaming-bind-addr: %w", err)
	}
	s.closers = append(s.closers, s.streams.Close)

	if s.settings.MetricsAddress != "" {
		if s.metricsListener, err = new(net.ListenConfig).Listen(ctx, "tcp", s.settings.MetricsAddress); err != nil {
			return fmt.Errorf("metrics-bind-addr: %w", err)
		}
		s.closers = append(s.closers, s.metricsListener.Close)
	}
	return nil
}

// listenCRI takes systemd's sockets and the configured one, so that the file can name a socket without an edit to the unit.
func (s *server) listenCRI(ctx context.Context) (err error) {
	if s.criListeners, err = socket.Inherited(); err != nil {
		return err
	}
	if s.settings.Endpoint == config.Inherited {
		if len(s.criListeners) == 0 {
			return errors.New("container-runtime-endpoint is fd://, but systemd passed no socket (start criserver through its socket unit, or name a unix:// socket)")
		}
		return nil
	}
	path := config.SocketPath(s.settings.Endpoint)
	if slices.ContainsFunc(s.criListeners, func(l net.Listener) bool { return socket.Serves(l, path) }) {
		return nil
	}
	listener, err := socket.Listen(ctx, path)
	if err != nil {
		return err
	}
	s.criListeners = append(s.criListeners, listener)
	s.closers = append(s.closers, listener.Close)
	return nil
}

// assemble connects the parts. None of them needs the daemon yet.
func (s *server) assemble(ctx context.Context) error {
	settings := s.settings
	s.metrics = metrics.New()
	s.cni = newCNI(settings, s.dirs, s.metrics.ObserveCNI)
	s.stats = stats.New(stats.Options{DiskBudget: settings.DiskUsageBudget})

	removeCreateJournal(s.dirs)
	daemon, err := newBackend(settings, s.dirs, s.metrics.ObserveDaemon)
	if err != nil {
		return err
	}
	s.closers = append(s.closers, daemon.Close)
	daemonState := connection.New(daemon.Traits())

	logs, err := crilog.NewManager(crilog.Counters{Written: s.metrics.LogWritten, Lost: s.metrics.LogLost}, settings.MaxLogLineSize)
	if err != nil {
		return err
	}
	s.closers = append(s.closers, logs.Close)

	s.images, err = image.New(image.Options{
		Store:            daemon,
		Link:             daemonState,
		PauseImage:       settings.PauseImage,
		FormerPauseImage: settings.FormerPauseImage,
		StallTimeout:     settings.PullProgressDeadline,
		LayerTotals:      s.stats.LayerTotals,
		ObservePull:      s.metrics.ObservePull,
		ObservePullStage: s.metrics.ObservePullStage,
	})
	if err != nil {
		return err
	}
	if err := s.startRegistries(ctx); err != nil {
		return err
	}
	s.runtime, err = runtime.New(runtime.Options{
		Backend:                daemon,
		Link:                   daemonState,
		Store:                  s.store,
		Images:                 s.images,
		CNI:                    s.cni,
		Streams:                s.streams,
		Logs:                   logs,
		Stats:                  s.stats,
		Metrics:                s.metrics,
		RunDir:                 s.dirs.ownRun("pods"),
		CgroupDriver:           settings.CgroupDriver,
		AlwaysPause:            settings.Pause == config.PauseAlways,
		LatePause:              settings.Pause != config.PauseMinimal,
		PrimeCgroupLock:        settings.PrimeCgroupLock,
		CreateMissingHostPaths: settings.CreateMissingHostPaths,
		CreateHostPathsUnder:   settings.CreateHostPathsUnder,
		CNIConfTemplate:        settings.CNIConfTemplate,
		CNIConfDir:             settings.CNIConfDir,
		Containers:             containerSettings(settings),
		NoUnprivilegedPorts:    !settings.UnprivilegedPorts,
		NoUnprivilegedPing:     !settings.UnprivilegedPing,
		AllowOtherCRI:          settings.AllowOtherCRIPods,
		OtherDaemon:            otherDaemon(settings, s.dirs),
		CRIDockerd:             newCRIDockerd(settings, s.dirs, s.criListeners),
		AdoptPods:              settings.AdoptPods,
		NRISocket:              settings.NRISocket,
		CDISpecDirs:            settings.CDISpecDirs,
		Version:                buildVersion(),
	})
	if err != nil || len(settings.PodCIDRs) == 0 {
		return err
	}
	_, err = s.runtime.UpdateRuntimeConfig(ctx, &runtimeapi.UpdateRuntimeConfigRequest{
		RuntimeConfig: &runtimeapi.RuntimeConfig{NetworkConfig: &runtimeapi.NetworkConfig{PodCidr: strings.Join(settings.PodCIDRs, ",")}},
	})
	return err
}

// close releases what claim and assemble took, the state's lock last. Pods are left alone.
func (s *server) close() {
	for _, closer := range slices.Backward(s.closers) {
		if err := closer(); err != nil && !errors.Is(err, net.ErrClosed) {
			logrus.WithError(err).Warn("Shutdown was not clean")
		}
	}
}
