// Package docker runs containers and keeps images in a local Docker Engine, through its API.
//
// A pod is a pause container, whose namespaces the pod's other containers join. Docker chooses each
// container's ID, so the core's key is a label. What we need while Docker is away is saved beside the
// core's record, as a containerInfo.
//
// The files named bypass_* hold all that does not go through the Engine API. bypass.go lists it.
package docker

import (
	"cmp"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

const (
	defaultEndpoint   = "unix:///var/run/docker.sock"
	defaultDataRoot   = "/var/lib/docker"
	defaultSpoolBytes = 64 << 20
)

// Options configure a Backend.
type Options struct {
	// Endpoint is the daemon's socket, as a path or a unix:// URL.
	Endpoint string
	// Owner marks this server's containers. No other container is changed, unless it is adopted.
	Owner string
	// Adopted reports whether a container that lacks the owner label has been adopted. It may be nil.
	Adopted func(id string) bool
	// JournalDir is ignored.
	//
	// Deprecated: the backend keeps no journal of its creates.
	JournalDir string
	// SpoolBytes bounds the output that Docker keeps for one container. The default is 64 MiB.
	SpoolBytes int64
	// CDISpecDirs hold CDI specs. The default is CDI's own.
	CDISpecDirs []string
	// Observe may be nil.
	Observe backend.Observer
}

// Backend is a Docker Engine.
type Backend struct {
	options Options
	socket  string
	// started is when this server did.
	started  time.Time
	current  atomic.Pointer[daemon]
	handlers atomic.Pointer[backend.Handlers]
	// containerd is the client of Docker's containerd, which outlives each connection to dockerd.
	containerd atomic.Pointer[followedContainerd]

	memory     daemonMemory
	containers containerCache
	images     imageCache
	// scratchInUse holds the keys of the scratch containers that a call is reading.
	scratchInUse sync.Map
	// pauseReads lets the first pods share one read of the pause program.
	pauseReads singleflight.Group
}

var (
	_ backend.Backend    = (*Backend)(nil)
	_ backend.ImageStore = (*Backend)(nil)
	_ backend.Adopter    = (*Backend)(nil)
)

// New returns a Backend that is not connected yet.
func New(options Options) (*Backend, error) {
	socket := strings.TrimPrefix(cmp.Or(options.Endpoint, defaultEndpoint), "unix://")
	switch {
	case !filepath.IsAbs(socket):
		return nil, errclass.Invalid.Errorf("the Docker endpoint %q is not a local socket: use one like %s", options.Endpoint, defaultEndpoint)
	case options.Owner == "":
		return nil, errclass.Invalid.Errorf("the Docker backend needs an owner name for its containers")
	case options.SpoolBytes < 0:
		return nil, errclass.Invalid.Errorf("the log spool size %d is negative", options.SpoolBytes)
	}
	options.SpoolBytes = cmp.Or(options.SpoolBytes, defaultSpoolBytes)
	b := &Backend{options: options, socket: socket, started: time.Now()}
	b.handlers.Store(&backend.Handlers{})
	return b, nil
}

// Traits says what is known without a connection.
func (*Backend) Traits() backend.Traits {
	return backend.Traits{Name: "docker", DataDir: defaultDataRoot}
}

// Close drops the connection and leaves containers running.
func (b *Backend) Close() error {
	b.current.Swap(nil).close()
	return b.containerd.Swap(nil).close()
}

func (b *Backend) daemon() (*daemon, error) {
	if d := b.current.Load(); d != nil {
		return d, nil
	}
	return nil, errclass.Unavailable.Errorf("not connected to Docker at %s", b.socket)
}
