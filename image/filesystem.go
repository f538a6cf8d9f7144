package image

import (
	"context"
	"path/filepath"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const (
	// kubelet lists images every 30 s, so under it the sizes never get this old.
	maxUsageAge    = time.Minute
	refreshTimeout = time.Minute
)

// ImageFsInfo answers from memory, with or without the daemon: kubelet exits if this call fails.
func (s *Service) ImageFsInfo(ctx context.Context, _ *runtimeapi.ImageFsInfoRequest) (*runtimeapi.ImageFsInfoResponse, error) {
	images, listedAt := s.usage.total()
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
		ImageFilesystems:     []*runtimeapi.FilesystemUsage{filesystemUsage(facts.ImageDir, images.Bytes, images.Inodes)},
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
