package image

import (
	"context"
	"errors"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// usage holds what the images take on disk, from the last list and our own pulls and removals since.
type usage struct {
	refreshing, measuring atomic.Bool

	mu     sync.Mutex
	images map[string]*backend.Image
	// layers has those that were measured, by chain ID. An unpacked layer never changes, so each is asked for once.
	layers map[string]backend.LayerUsage
	// dir is where the layers were measured. It changes with the daemon's snapshotter or storage driver.
	dir string
	// unsupported is set from when the daemon could not tell a layer's size until it has told one.
	unsupported bool
	listedAt    time.Time
	changedAt   time.Time
}

// countTimeout keeps a snapshotter that hangs from holding a finished pull. The next list measures what is left.
const countTimeout = 2 * time.Second

// countPulled has the image in the total when it returns.
func (s *Service) countPulled(ctx context.Context, image *backend.Image) {
	ctx, cancel := context.WithTimeout(ctx, countTimeout)
	defer cancel()
	s.usage.pulled(image)
	s.measure(ctx, image)
}

// countListed measures new layers in the background, so that a snapshotter that hangs holds up no list.
func (s *Service) countListed(ctx context.Context, images []*backend.Image, started time.Time) {
	s.usage.listed(images, started)
	if !s.usage.measuring.CompareAndSwap(false, true) {
		return
	}
	go func() {
		defer s.usage.measuring.Store(false)
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), refreshTimeout)
		defer cancel()
		s.measure(ctx, images...)
	}()
}

// measure asks for the layers that have no size yet. Those that it fails to get are asked for after the next list.
func (s *Service) measure(ctx context.Context, images ...*backend.Image) {
	dir := s.options.Link.Facts().ImageDir
	s.usage.measureIn(dir)
	for _, image := range images {
		err := s.measureLayers(ctx, dir, image)
		if errors.Is(err, errclass.Unsupported) {
			s.usage.setUnsupported()
			return
		}
		// An imported image may not be unpacked yet.
		if errclass.NotFound.Ignore(err) != nil {
			logrus.WithError(err).WithField("image", image.ID).Debug("Could not learn what an image takes on disk")
		}
	}
}

func (s *Service) measureLayers(ctx context.Context, dir string, image *backend.Image) error {
	for _, chainID := range image.Layers {
		if s.usage.hasLayer(chainID) {
			continue
		}
		layer, err := s.options.Store.LayerUsage(ctx, chainID)
		if err != nil {
			return err
		}
		s.usage.setLayer(dir, chainID, layer)
	}
	return nil
}

// listed records a list, unless a pull, a removal or another list was recorded after it started.
func (u *usage) listed(images []*backend.Image, started time.Time) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if started.Before(u.changedAt) || started.Before(u.listedAt) {
		return
	}
	u.images, u.listedAt = make(map[string]*backend.Image, len(images)), started
	for _, image := range images {
		u.images[image.ID] = image
	}
	u.forgetUnusedLayers()
}

func (u *usage) pulled(image *backend.Image) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.images == nil {
		u.images = map[string]*backend.Image{}
	}
	u.images[image.ID], u.changedAt = image, time.Now()
}

func (u *usage) removed(id string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(u.images, id)
	u.changedAt = time.Now()
	u.forgetUnusedLayers()
}

func (u *usage) forgetUnusedLayers() {
	used := u.usedLayers()
	maps.DeleteFunc(u.layers, func(chainID string, _ backend.LayerUsage) bool { return !used[chainID] })
}

func (u *usage) usedLayers() map[string]bool {
	used := make(map[string]bool, len(u.layers))
	for _, image := range u.images {
		for _, chainID := range image.Layers {
			used[chainID] = true
		}
	}
	return used
}

func (u *usage) measureIn(dir string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.layers == nil || u.dir != dir {
		u.layers, u.dir = map[string]backend.LayerUsage{}, dir
	}
}

func (u *usage) hasLayer(chainID string) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	_, measured := u.layers[chainID]
	return measured
}

func (u *usage) setLayer(dir, chainID string, layer backend.LayerUsage) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.dir == dir {
		u.layers[chainID], u.unsupported = layer, false
	}
}

func (u *usage) setUnsupported() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.unsupported = true
}

func (u *usage) total() (total backend.LayerUsage, listedAt time.Time) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.unsupported {
		for _, image := range u.images {
			total.Bytes += image.Size
		}
		return total, u.listedAt
	}
	for chainID := range u.usedLayers() {
		total.Bytes += u.layers[chainID].Bytes
		total.Inodes += u.layers[chainID].Inodes
	}
	return total, u.listedAt
}
