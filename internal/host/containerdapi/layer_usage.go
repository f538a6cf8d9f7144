package containerdapi

import (
	"context"

	"github.com/criserver/criserver/internal/backend"
)

// LayerUsage returns what the snapshotter counted when it committed an image's layer.
func (c *Client) LayerUsage(ctx context.Context, snapshotter, chainID string) (backend.LayerUsage, error) {
	usage, err := c.SnapshotService(snapshotter).Usage(ctx, chainID)
	if err != nil {
		return backend.LayerUsage{}, Failure("read the size of layer "+chainID, err)
	}
	return backend.LayerUsage{Bytes: uint64(max(usage.Size, 0)), Inodes: uint64(max(usage.Inodes, 0))}, nil
}
