package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/sirupsen/logrus"
	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/config"
	"github.com/criserver/criserver/internal/rpc"
	"github.com/criserver/criserver/metrics"
)

const (
	// drainTimeout is how long calls in flight may finish after SIGTERM. The next start undoes or completes the rest.
	drainTimeout = 10 * time.Second
	// workersTimeout keeps a worker that is stuck on a disk or a daemon from holding up a restart.
	workersTimeout    = 5 * time.Second
	httpHeaderTimeout = 10 * time.Second
	httpIdleTimeout   = 2 * time.Minute
)

// serve runs the server until ctx ends.
func serve(ctx context.Context, loader *config.Loader, settings *config.Config) error {
	// A log reader may go away, which must not end a node's runtime. Catch the signal, and do not
	// ignore it: the CNI plugins that we run would inherit that.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	reloads := make(chan os.Signal, 1)
	signal.Notify(reloads, syscall.SIGHUP)

	s := &server{loader: loader, settings: settings}
	s.effective.Store(settings)
	defer s.close()
	if err := s.claim(ctx); err != nil {
		return err
	}
	if err := s.assemble(ctx); err != nil {
		return err
	}
	return s.run(ctx, reloads)
}

func (s *server) run(ctx context.Context, reloads <-chan os.Signal) error {
	tracing, err := s.startTracing(ctx)
	if err != nil {
		return err
	}
	// Any part that stops by itself stops the whole server.
	failure := make(firstFailure, 1)

	// The workers outlive ctx, because the calls being drained depend on them.
	workersCtx, stopWorkers := context.WithCancel(context.WithoutCancel(ctx))
	defer stopWorkers()
	var workers sync.WaitGroup
	workers.Go(func() { s.cni.Run(workersCtx) })
	workers.Go(func() { s.stats.Run(workersCtx) })
	workers.Go(func() { failure.report("runtime", s.runtime.Run(workersCtx)) })
	s.metrics.ConfigLoaded(true)
	go s.reloadOn(ctx, reloads)

	go func() { failure.report("streaming server", s.streams.Serve(s.runtime.Streaming())) }()
	if s.metricsListener != nil {
		web := s.newMetricsServer()
		s.closers = append(s.closers, web.Close)
		go func() { failure.report("metrics server", web.Serve(s.metricsListener)) }()
		logrus.WithField("address", s.metricsListener.Addr().String()).Info("Serving metrics")
	}
	cri := grpc.NewServer(append(rpc.ServerOptions(s.metrics.UnaryInterceptor(), s.metrics.StreamInterceptor()), tracing...)...)
	runtimeapi.RegisterRuntimeServiceServer(cri, s.runtime)
	runtimeapi.RegisterImageServiceServer(cri, s.images)
	for _, listener := range s.criListeners {
		go func() { failure.report("CRI server", cri.Serve(listener)) }()
		logrus.WithFields(logrus.Fields{"socket": listener.Addr().String(), "backend": s.settings.Backend, "version": buildVersion()}).Info("Serving CRI")
	}
	notifySystemd(daemon.SdNotifyReady)

	select {
	case <-ctx.Done():
	case err = <-failure:
	}
	logrus.Info("Stopping; pods keep running")
	notifySystemd(daemon.SdNotifyStopping)
	s.runtime.EndStreams()
	if !finishesWithin(drainTimeout, cri.GracefulStop) {
		logrus.Warnf("Cancelling the calls that did not finish within %s", drainTimeout)
		// Run it in the background: Stop can block behind GracefulStop, which waits for a handler that is stuck.
		go cri.Stop()
	}
	stopWorkers()
	if !finishesWithin(workersTimeout, workers.Wait) {
		logrus.Warnf("Background work did not stop within %s", workersTimeout)
	}
	return err
}

// firstFailure holds the error of the first part that stopped.
type firstFailure chan error

func (f firstFailure) report(part string, err error) {
	select {
	case f <- fmt.Errorf("%s: %w", part, cmp.Or(err, errors.New("stopped unexpectedly"))):
	default:
	}
}

func (s *server) newMetricsServer() *http.Server {
	return &http.Server{
		Handler: s.metrics.Handler(metrics.Sources{
			Pods: s.runtime.Pods, Stats: s.stats, Ready: s.runtime.Ready, Pprof: s.settings.Pprof,
			Config: func() ([]byte, error) { return s.effective.Load().JSON() },
		}),
		ReadHeaderTimeout: httpHeaderTimeout,
		IdleTimeout:       httpIdleTimeout,
	}
}

func finishesWithin(limit time.Duration, work func()) bool {
	done := make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	select {
	case <-done:
		return true
	case <-time.After(limit):
		return false
	}
}

func notifySystemd(state string) {
	if _, err := daemon.SdNotify(false, state); err != nil {
		logrus.WithError(err).Warn("systemd could not be told " + state)
	}
}
