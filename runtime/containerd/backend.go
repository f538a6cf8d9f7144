// Package containerd runs containers and keeps images through containerd's native API. It builds
// its own OCI specs and never calls containerd's CRI plugin.
package containerd

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/containerd/containerd/v2/pkg/identifiers"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/cgroup"
	"github.com/criserver/criserver/internal/spec/ocispec"
)

const (
	defaultEndpoint    = "/run/containerd/containerd.sock"
	defaultSnapshotter = "overlayfs"
	defaultDataDir     = "/var/lib/containerd"
	// kubernetesNamespace is where containerd's CRI plugin works, and where cAdvisor looks.
	kubernetesNamespace = "k8s.io"
)

// Options configure a Backend.
type Options struct {
	// Endpoint is containerd's socket, as a path or a unix:// address.
	Endpoint  string
	Namespace string
	// Owner marks this server's containers.
	Owner string
	// Snapshotter serves the handlers that name none.
	Snapshotter string
	// RunDir, on /run, is the backend's own. It need not exist yet.
	RunDir string
	// Handlers are the runtime handlers. One with the empty name replaces the default.
	Handlers []Handler
	// HostsDirs hold registry configuration in containerd's hosts.toml layout.
	HostsDirs   []string
	CDISpecDirs []string
	// LabelKind labels containers as the CRI plugin does, for cAdvisor, but only while that plugin is off.
	LabelKind bool
	// Observe may be nil.
	Observe backend.Observer
}

// Backend is a backend.Backend and a backend.ImageStore over one containerd.
type Backend struct {
	options  Options
	socket   string
	handlers map[string]Handler
	node     ocispec.Node

	// life ends with Close, and with it all background work.
	life  context.Context
	close context.CancelFunc

	// client is not probed, and dials only when it is first used.
	client  *connection
	current atomic.Pointer[connection]
	changed atomic.Pointer[func(id string)]

	mu         sync.Mutex
	containers map[string]*container
	// leases are those that a call of this process is using.
	leases map[string]struct{}

	rescuing  sync.Once
	shims     shimGates
	manifests manifestCache
	// scratchDir prepares the directory for short-lived FIFOs and mounts, once.
	scratchDir func() (string, error)
}

var (
	_ backend.Backend    = (*Backend)(nil)
	_ backend.ImageStore = (*Backend)(nil)
	_ backend.SpecEditor = (*Backend)(nil)
)

// New checks the options. It does not contact the daemon.
func New(options Options) (*Backend, error) {
	options.Namespace = cmp.Or(options.Namespace, kubernetesNamespace)
	options.Snapshotter = cmp.Or(options.Snapshotter, defaultSnapshotter)
	socket := strings.TrimPrefix(cmp.Or(options.Endpoint, defaultEndpoint), "unix://")
	if !filepath.IsAbs(socket) {
		return nil, fmt.Errorf("containerd endpoint %q is not a local socket: give an absolute path or a unix:// address", options.Endpoint)
	}
	if err := identifiers.Validate(options.Namespace); err != nil {
		return nil, fmt.Errorf("containerd namespace: %w", err)
	}
	handlers, err := completeHandlers(options.Handlers, options.Snapshotter)
	if err != nil {
		return nil, err
	}
	b := &Backend{
		options:    options,
		socket:     socket,
		handlers:   handlers,
		node:       ocispec.Node{Namespace: options.Namespace, Unified: cgroup.Unified(), Swap: cgroup.HasSwap(), CDISpecDirs: options.CDISpecDirs},
		containers: map[string]*container{},
		leases:     map[string]struct{}{},
		scratchDir: freshDir(filepath.Join(options.RunDir, "scratch")),
	}
	if b.client, err = b.dial(); err != nil {
		return nil, err
	}
	b.life, b.close = context.WithCancel(context.Background())
	return b, nil
}

// Traits implements backend.Daemon.
func (*Backend) Traits() backend.Traits {
	return backend.Traits{Name: "containerd", JoinsByPath: true, DataDir: defaultDataDir}
}

// Close implements backend.Daemon.
func (b *Backend) Close() error {
	b.close()
	b.current.Store(nil)
	return b.client.Close()
}
