package docker

import (
	"sync"
	"sync/atomic"
)

// remembered spares requests about one container. All of it may be lost at any time.
type remembered struct {
	// hostPID is the main process, if it was last seen running as a host process.
	hostPID atomic.Int64
	// ownStart is set from our start request until its event.
	ownStart atomic.Bool
	imageID  atomic.Pointer[string]
	layerDir atomic.Pointer[string]

	// made is told the PID when containerd has made the process, which is before Docker starts it.
	made atomic.Pointer[func(pid int)]
	// witnessing guards dir, where an exit is saved. It is empty once the container is forgotten.
	witnessing sync.Mutex
	dir        string

	// limits orders writes to the cgroup, and guards limited.
	limits  sync.Mutex
	limited bool
}

type containerCache struct{ byID sync.Map }

func (c *containerCache) get(id string) *remembered {
	if known := c.peek(id); known != nil {
		return known
	}
	known, _ := c.byID.LoadOrStore(id, new(remembered))
	return known.(*remembered)
}

func (c *containerCache) peek(id string) *remembered {
	if known, ok := c.byID.Load(id); ok {
		return known.(*remembered)
	}
	return nil
}

func (c *containerCache) takeOwnStart(id string) bool {
	known := c.peek(id)
	return known != nil && known.ownStart.Swap(false)
}

func (c *containerCache) forget(id string) {
	if known, ok := c.byID.LoadAndDelete(id); ok {
		known.(*remembered).witnessInto("")
	}
}
