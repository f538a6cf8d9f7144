package containerd

import (
	"context"
	"fmt"
	"slices"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/mount"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc"

	"github.com/criserver/criserver/internal/unpack"
)

// syncingClient returns a client whose unpacks put each layer on the disk before they commit it. A power cut could
// otherwise leave a damaged image that looks whole. The client shares our connection, so it must not be closed.
func (b *Backend) syncingClient() (*client.Client, error) {
	conn, ok := b.api.Conn().(*grpc.ClientConn)
	if !ok {
		return nil, fmt.Errorf("the connection to containerd is a %T, not gRPC", b.api.Conn())
	}
	return client.NewWithConn(conn, client.WithServices(client.WithDiffService(syncingDiffer{b.api.DiffService()})))
}

type syncingDiffer struct{ client.DiffService }

// Apply asks the daemon to sync, and then syncs too. The erofs differ ignores the request (Apply in containerd's
// plugins/diff/erofs/differ.go), and early daemons do not know it. After a daemon that did sync, little is left to write.
func (d syncingDiffer) Apply(ctx context.Context, layer v1.Descriptor, mounts []mount.Mount, options ...diff.ApplyOpt) (v1.Descriptor, error) {
	applied, err := d.DiffService.Apply(ctx, layer, mounts, append(slices.Clip(options), diff.WithSyncFs(true))...)
	dir := layerDir(mounts)
	if err != nil || dir == "" {
		return applied, err
	}
	if err := unpack.SyncFilesystemOf(dir); err != nil {
		return v1.Descriptor{}, fmt.Errorf("write layer %s to the disk: %w", layer.Digest, err)
	}
	return applied, nil
}
