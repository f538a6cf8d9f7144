package docker

import (
	"context"
	"os"
	"slices"
	"strings"
	"time"

	contentapi "github.com/containerd/containerd/api/services/content/v1"
)

// HeldUpPulls implements backend.ImageStore.
//
// Docker does not reliably say that a layer is behind max-concurrent-downloads, so any download that
// advances may hold the slot that a silent pull waits for. The classic store can drop its "Waiting"
// (broadcast in distribution/xfer/transfer.go in moby). The containerd store has had the limit since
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
	ctx, known := d.inStore(ctx)
	if !known {
		return false, nil
	}
	// Every release is asked, since Docker's reports also stop while its containerd is frozen.
	// One that we cannot reach has no downloads to show, and must not switch the deadline off.
	downloads, _ := contentapi.NewContentClient(d.underlay.conn).ListStatuses(ctx, &contentapi.ListStatusesRequest{})
	advanced := slices.ContainsFunc(downloads.GetStatuses(), func(download *contentapi.Status) bool {
		return download.GetUpdatedAt().AsTime().After(since)
	})
	return advanced && !d.releasedBefore("29.7"), ctx.Err()
}

// classicDownloadAdvanced looks at the files that layers are downloaded into (createDownloadFile in
// distribution/pull_v2.go in moby), since no API lists the classic store's downloads.
func (d *daemon) classicDownloadAdvanced(since time.Time) bool {
	entries, _ := os.ReadDir(d.tempDir())
	return slices.ContainsFunc(entries, func(entry os.DirEntry) bool {
		if !strings.HasPrefix(entry.Name(), "GetImageBlob") {
			return false
		}
		info, err := entry.Info()
		return err == nil && info.ModTime().After(since)
	})
}
