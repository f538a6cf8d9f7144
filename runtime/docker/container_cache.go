package docker

import (
	"sync"
	"sync/atomic"

	"github.com/criserver/criserver/internal/host/shim"
)

// A cachedContainer spares requests about one container. All of it may be lost at any time.
type cachedContainer struct {
	// hostPID is the main process, if it was last seen running as a host process.
	hostPID atomic.Int64
	// ownStart is set from our start request until Docker's event for it.
	ownStart atomic.Bool
	imageID  atomic.Pointer[string]
	runtime  atomic.Pointer[string]
	layerDir atomic.Pointer[string]
	// onCreated is told the PID when containerd has created the process, which is before Docker starts it.
	onCreated atomic.Pointer[func(pid int)]
	// createRetry is stopped by AbortStart.
	createRetry shim.CreateRetry

	// dirMu guards dir, where an exit event is saved. dir is empty once the container is removed, so that
	// a late event writes nothing into a directory that the core is deleting.
	dirMu sync.Mutex
	dir   string

	// cgroupMu orders writes to the cgroup, and guards cgroupWritten.
	cgroupMu      sync.Mutex
	cgroupWritten bool
}

func (c *cachedContainer) setDir(dir string) {
	c.dirMu.Lock()
	defer c.dirMu.Unlock()
	c.dir = dir
}

type containerCache struct{ byID sync.Map }

func (c *containerCache) get(id string) *cachedContainer {
	if cached := c.peek(id); cached != nil {
		return cached
	}
	cached, _ := c.byID.LoadOrStore(id, new(cachedContainer))
	return cached.(*cachedContainer)
}

func (c *containerCache) peek(id string) *cachedContainer {
	if cached, ok := c.byID.Load(id); ok {
		return cached.(*cachedContainer)
	}
	return nil
}

func (c *containerCache) takeOwnStart(id string) bool {
	cached := c.peek(id)
	return cached != nil && cached.ownStart.Swap(false)
}

func (c *containerCache) forget(id string) {
	if cached, ok := c.byID.LoadAndDelete(id); ok {
		cached.(*cachedContainer).setDir("")
	}
}
