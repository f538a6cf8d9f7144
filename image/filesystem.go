package image

import (
	"context"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

const (
	// kubelet lists images every 30 s, so under it the sizes never get this old.
	maxUsageAge    = time.Minute
	refreshTimeout = time.Minute
)

// ImageFsInfo answers from memory, with or without the daemon: kubelet exits if this call fails.
func (s *Service) ImageFsInfo(ctx context.Context, _ *runtimeapi.ImageFsInfoRequest) (*runtimeapi.ImageFsInfoResponse, error) {
	imageBytes, listedAt := s.usage.total()
	if time.Since(listedAt) > maxUsageAge && s.options.Link.Err() == nil && s.usage.refreshing.CompareAndSwap(false, true) {
		go func() {
			defer s.usage.refreshing.Store(false)
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), refreshTimeout)
			defer cancel()
			// After a failure the last figure stands, and the next call tries again.
			_, _ = s.listStore(ctx)
		}()
	}
	facts := s.options.Link.Facts()
	layerBytes, layerInodes := s.options.LayerTotals()
	return &runtimeapi.ImageFsInfoResponse{
		// Only a walk could count the images' inodes. kubelet evicts by the filesystem's own count.
		ImageFilesystems:     []*runtimeapi.FilesystemUsage{filesystemUsage(facts.ImageDir, imageBytes, 0)},
		ContainerFilesystems: []*runtimeapi.FilesystemUsage{filesystemUsage(facts.LayerDir, layerBytes, layerInodes)},
	}, nil
}

func filesystemUsage(dir string, bytes, inodes uint64) *runtimeapi.FilesystemUsage {
	return &runtimeapi.FilesystemUsage{
		Timestamp:  time.Now().UnixNano(),
		FsId:       &runtimeapi.FilesystemIdentifier{Mountpoint: nearestExisting(dir)},
		UsedBytes:  &runtimeapi.UInt64Value{Value: bytes},
		InodesUsed: &runtimeapi.UInt64Value{Value: inodes},
	}
}

// nearestExisting returns a path that kubelet can stat, on the device where dir is or will be made.
func nearestExisting(dir string) string {
	for dir = filepath.Join("/", dir); dir != "/"; dir = filepath.Dir(dir) {
		if resolved, err := filepath.EvalSymlinks(dir); err == nil {
			return resolved
		}
	}
	return dir
}

// usage holds the images' sizes, from the last list and our own pulls and removals since.
type usage struct {
	refreshing atomic.Bool

	mu        sync.Mutex
	sizes     map[string]uint64
	listedAt  time.Time
	changedAt time.Time
}

// listed records a list, unless a pull, a removal or another list was recorded after it started.
func (u *usage) listed(images []*backend.Image, started time.Time) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if started.Before(u.changedAt) || started.Before(u.listedAt) {
		return
	}
	u.sizes, u.listedAt = make(map[string]uint64, len(images)), started
	for _, image := range images {
		u.sizes[image.ID] = image.Size
	}
}

// set records a pull, or with size zero a removal.
func (u *usage) set(id string, size uint64) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.changedAt = time.Now()
	if size == 0 {
		delete(u.sizes, id)
		return
	}
	if u.sizes == nil {
		u.sizes = map[string]uint64{}
	}
	u.sizes[id] = size
}

func (u *usage) total() (bytes uint64, listedAt time.Time) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, size := range u.sizes {
		bytes += size
	}
	return bytes, u.listedAt
}
