package docker

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/docker/docker/api/types"
	"github.com/docker/docker/api/types/system"
	"github.com/docker/docker/api/types/versions"
	"github.com/docker/docker/client"
	"golang.org/x/sync/singleflight"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// The first API version with each feature.
const (
	apiOldest              = "1.41"
	apiCurrentCapabilities = "1.42"
	apiAnnotations         = "1.43"
	apiRecursiveReadOnly   = "1.44"
	apiImageMounts         = "1.48"
	apiWritableCgroups     = "1.48"
	// apiDocker29 is that of Docker 29.0 and 29.1.
	apiDocker29 = "1.52"
)

// daemon is one connection, and what was learnt when it was made. Those facts never change.
type daemon struct {
	api       *client.Client
	transport *http.Transport
	observe   backend.Observer
	info      system.Info
	// version is the API version in use.
	version string
	// newestVersion is the newest that the daemon offers.
	newestVersion string
	facts         *backend.Facts
	// containerd and records are nil unless Docker's containerd was found.
	containerd *containerdapi.Client
	records    *imageRecords

	*daemonMemory
}

// daemonMemory passes from each connection to the next. A reload connects again while calls
// go on with the former one.
type daemonMemory struct {
	removals singleflight.Group
	// warned holds the daemon's warnings that are in our log: it repeats them for every container.
	warned sync.Map
	// shortSeccompFailed is set once a pause container has failed under the short profile.
	shortSeccompFailed atomic.Bool
}

// Connect replaces any earlier connection and describes the daemon.
func (b *Backend) Connect(ctx context.Context) (*backend.Facts, error) {
	d, err := b.newDaemon()
	if err != nil {
		return nil, err
	}
	if err := d.handshake(ctx); err != nil {
		d.close()
		return nil, err
	}
	d.containerd, d.records = b.connectContainerd(d)
	d.facts = d.describe(d.imageDir(ctx), *b.handlers.Load())
	d.facts.PluginOn = d.hasCRIPlugin(ctx)
	b.current.Swap(d).close()
	return d.facts, nil
}

// newDaemon builds a new client, because a client negotiates its version only once.
func (b *Backend) newDaemon() (*daemon, error) {
	transport := &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", b.socket)
		},
		DisableCompression:  true,
		MaxIdleConnsPerHost: 16,
		IdleConnTimeout:     time.Minute,
	}
	api, err := client.NewClientWithOpts(
		client.WithHost("unix://"+b.socket),
		client.WithHTTPClient(&http.Client{Transport: transport, CheckRedirect: client.CheckRedirect}),
		client.WithUserAgent("criserver"),
	)
	if err != nil {
		return nil, errclass.Invalid.Errorf("the Docker endpoint %s: %w", b.socket, err)
	}
	return &daemon{api: api, transport: transport, observe: b.options.Observe, daemonMemory: &b.memory}, nil
}

func (d *daemon) handshake(ctx context.Context) error {
	ping, err := d.ping(ctx)
	if err != nil {
		return err
	}
	if versions.LessThan(ping.APIVersion, apiOldest) {
		return errclass.Unavailable.Errorf("the daemon offers API version %q, and %s (Docker 20.10) is the oldest that works", ping.APIVersion, apiOldest)
	}
	d.api.NegotiateAPIVersionPing(ping)
	d.version, d.newestVersion = d.api.ClientVersion(), ping.APIVersion
	if d.info, err = ask(d, "info", func() (system.Info, error) { return d.api.Info(ctx) }); err != nil {
		return errclass.Unavailable.Wrap(fmt.Errorf("describe the daemon with API version %s: %w", d.version, err))
	}
	if d.securityOption("rootless") != "" {
		return errclass.Unavailable.Errorf("the daemon is rootless, and pods need one that runs as root")
	}
	if driver := d.info.CgroupDriver; driver != backend.Cgroupfs && driver != backend.Systemd {
		return errclass.Unavailable.Errorf("the daemon's cgroup driver is %q, and pods need cgroupfs or systemd", driver)
	}
	return nil
}

// Ping checks that the daemon answers.
func (b *Backend) Ping(ctx context.Context) error {
	d, err := b.daemon()
	if err == nil {
		_, err = d.ping(ctx)
	}
	return err
}

func (d *daemon) ping(ctx context.Context) (types.Ping, error) {
	ping, err := ask(d, "ping", func() (types.Ping, error) { return d.api.Ping(ctx) })
	return ping, errclass.Unavailable.Wrap(err)
}

// close leaves calls that are under way to finish.
func (d *daemon) close() {
	if d != nil {
		d.transport.CloseIdleConnections()
	}
}

func (d *daemon) has(apiVersion string) bool {
	return versions.GreaterThanOrEqualTo(d.version, apiVersion)
}
