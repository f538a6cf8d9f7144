package docker

import (
	"context"
	"slices"
	"time"

	contentapi "github.com/containerd/containerd/api/services/content/v1"
)

// HeldUpPulls implements backend.ImageStore.
//
// The classic store says "Waiting" of a layer that is behind max-concurrent-downloads. The containerd
// store has had that limit since Docker 29.7 (daemon/containerd/image_pull.go in moby), and says
// nothing: any download that advances may hold the slot that a silent pull waits for.
func (b *Backend) HeldUpPulls(ctx context.Context, since time.Time) (bool, error) {
	d, err := b.daemon()
	if err != nil {
		return false, err
	}
	if _, err := d.ping(ctx); err != nil {
		return false, err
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
