package docker

import (
	"maps"
	"sync"
	"time"

	"github.com/moby/sys/user"

	"github.com/criserver/criserver/internal/backend"
)

// imageCache holds, by image ID, what spares requests. All of it may be lost at any time.
type imageCache struct {
	mu   sync.Mutex
	byID map[string]imageEntry
}

type imageEntry struct {
	// inspected is good for its size and configuration. Its names are those of inspectedAt or later.
	inspected   *backend.Image
	inspectedAt time.Time
	// tagDigests has what our pulls of tags led to. The classic store gives several manifests one ID,
	// and does not keep which of them a tag stood for. The map is replaced, never changed.
	tagDigests map[string]string
	// root is who Docker runs as when no user is named.
	root *user.ExecUser
	// knownPause says whether the image's command is a known pause program. It is nil until that has been read.
	knownPause *bool
	// removed marks an image that lost its names, but that Docker keeps for a running container.
	removed bool
}

func (c *imageCache) get(id string) imageEntry {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byID[id]
}

func (c *imageCache) edit(id string, change func(*imageEntry)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	entry := c.byID[id]
	change(&entry)
	if c.byID == nil {
		c.byID = map[string]imageEntry{}
	}
	c.byID[id] = entry
}

func (c *imageCache) pulled(id, tag, digested string) {
	c.edit(id, func(entry *imageEntry) {
		known := map[string]string{}
		maps.Copy(known, entry.tagDigests)
		known[tag] = digested
		entry.tagDigests = known
	})
}

func (c *imageCache) forget(gone func(id string) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.byID, func(id string, _ imageEntry) bool { return gone(id) })
}

func (c *imageCache) rootUser(id string) *user.ExecUser { return c.get(id).root }

// hides reports whether the image counts as removed. A new name brings it back.
func (c *imageCache) hides(image *backend.Image) bool {
	if !c.get(image.ID).removed {
		return false
	}
	if len(image.RepoTags)+len(image.RepoDigests) == 0 {
		return true
	}
	c.edit(image.ID, func(entry *imageEntry) { entry.removed = false })
	return false
}
