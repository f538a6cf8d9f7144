// Package containerd runs containers and keeps images through containerd's native API. It builds
// its own OCI specs and never calls containerd's CRI plugin.
//
// containerd keeps a container's record apart from its task, the running process, and forgets how a
// task ended once that is deleted. So a start saves a taskInfo in the container's directory, one
// goroutine waits for each task's exit, and the task is deleted only after the core has saved that exit.
//
// The files named bypass_* hold all that does not go through the API. bypass.go lists it.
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
	"github.com/criserver/criserver/internal/download"
	"github.com/criserver/criserver/internal/host/cgroup"
	"github.com/criserver/criserver/internal/host/containerdapi"
	"github.com/criserver/criserver/internal/spec/ocispec"
	"github.com/criserver/criserver/internal/unpack"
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
	// SyncLayers mounts writable layers without the volatile option.
	SyncLayers bool
	// RunDir, on /run, is the backend's own. It need not exist yet.
	RunDir string
	// Handlers are the runtime handlers. One with the empty name replaces the default.
	Handlers []Handler
	// HostsDirs hold registry configuration in containerd's hosts.toml layout.
	HostsDirs   []string
	CDISpecDirs []string
	// Pulls limit all pulls together. The zero value stands for the defaults.
	Pulls backend.PullLimits
	// LabelKind labels containers as the CRI plugin does, for cAdvisor, but only while that plugin is off.
	LabelKind bool
	// Observe may be nil.
	Observe backend.Observer
}

// Backend is a backend.Backend and a backend.ImageStore over one containerd.
type Backend struct {
	options  Options
	handlers atomic.Pointer[backend.Handlers]
	node     ocispec.Node

	// life ends with Close, and with it all background work.
	life  context.Context
	close context.CancelFunc

	api *containerdapi.Client
	// connection is nil until Connect has succeeded.
	connection atomic.Pointer[connection]
	// changed is the core's callback from the latest Watch.
	changed atomic.Pointer[func(id string)]

	mu         sync.Mutex
	containers map[string]*container
	// leases are those that a call of this process is using.
	leases map[string]struct{}

	downloads *download.Pool
	unpacker  *unpack.Unpacker
	// daemonUnpacks lets pulls share a layer that containerd unpacks.
	daemonUnpacks unpack.Locks

	watchingOutputs sync.Once
	shims           shimGates
	// images is current only after a call of imageWatch, since other tools may change images at any time.
	images     *imageIndex
	imageWatch *containerdapi.ImageWatch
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
	options.Pulls = cmp.Or(options.Pulls, backend.DefaultPullLimits())
	socket := strings.TrimPrefix(cmp.Or(options.Endpoint, defaultEndpoint), "unix://")
	if !filepath.IsAbs(socket) {
		return nil, fmt.Errorf("containerd endpoint %q is not a local socket: give an absolute path or a unix:// address", options.Endpoint)
	}
	if err := identifiers.Validate(options.Namespace); err != nil {
		return nil, fmt.Errorf("containerd namespace: %w", err)
	}
	handlers, err := entriesOf(options.Handlers)
	if err != nil {
		return nil, err
	}
	b := &Backend{
		options:    options,
		node:       ocispec.Node{Namespace: options.Namespace, Unified: cgroup.Unified(), CDISpecDirs: options.CDISpecDirs},
		containers: map[string]*container{},
		leases:     map[string]struct{}{},
		downloads:  download.NewPool(options.Pulls.Connections, options.Pulls.RangeSize),
		unpacker:   unpack.New(options.Pulls.Unpacks),
		scratchDir: freshDir(filepath.Join(options.RunDir, "scratch")),
	}
	if b.api, err = containerdapi.New(containerdapi.Address{Socket: socket, Namespace: options.Namespace}, options.Observe); err != nil {
		return nil, err
	}
	b.handlers.Store(&handlers)
	b.images = newImageIndex(b.api.ContentStore())
	b.imageWatch = b.api.WatchImages(b.images)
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
	b.connection.Store(nil)
	return b.api.Close()
}
