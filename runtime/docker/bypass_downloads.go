package docker

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/content"
)

// HeldUpPulls implements backend.ImageStore.
//
// Docker does not reliably say that a layer is behind max-concurrent-downloads, so any download that
// advances may hold the slot that a silent pull waits for. The classic store can drop its "Waiting"
// (broadcast in moby's daemon/internal/distribution/xfer/transfer.go). The containerd store has had the limit since
// Docker 29.7 (daemon/containerd/image_pull.go), and says nothing.
func (b *Backend) HeldUpPulls(ctx context.Context, since time.Time) (bool, error) {
	d, err := b.daemon()
	if err != nil {
		return false, err
	}
	if _, err := d.ping(ctx); err != nil {
		return false, err
	}
	if !d.usesContainerdStore() {
		return d.classicDownloadAdvanced(since), nil
	}
	if d.containerd == nil {
		return false, nil
	}
	// Ask even before Docker 29.7: progress also stops while containerd is frozen, and this request then
	// waits for it. Ignore an error, or a containerd that we cannot reach would switch the deadline off.
	downloads, _ := d.containerd.ContentStore().ListStatuses(ctx)
	advanced := slices.ContainsFunc(downloads, func(download content.Status) bool { return download.UpdatedAt.After(since) })
	return advanced && !d.releasedBefore("29.7"), ctx.Err()
}

// classicDownloadAdvanced looks at the files that layers are downloaded into (createDownloadFile in
// moby's daemon/internal/distribution/pull_v2.go), since no API lists the classic store's downloads.
// It finds none if DOCKER_TMPDIR has moved them.
func (d *daemon) classicDownloadAdvanced(since time.Time) bool {
	entries, _ := os.ReadDir(filepath.Join(d.info.DockerRootDir, "tmp"))
	return slices.ContainsFunc(entries, func(entry os.DirEntry) bool {
		if !strings.HasPrefix(entry.Name(), "GetImageBlob") {
			return false
		}
		info, err := entry.Info()
		return err == nil && info.ModTime().After(since)
	})
}
