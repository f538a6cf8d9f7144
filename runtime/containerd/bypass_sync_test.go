package containerd

import (
	"context"
	"io/fs"
	"path/filepath"
	"testing"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/mount"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type recordingDiffer struct {
	client.DiffService
	config diff.ApplyConfig
}

func (d *recordingDiffer) Apply(ctx context.Context, layer v1.Descriptor, _ []mount.Mount, options ...diff.ApplyOpt) (v1.Descriptor, error) {
	for _, option := range options {
		if err := option(ctx, layer, &d.config); err != nil {
			return v1.Descriptor{}, err
		}
	}
	return layer, nil
}

func TestALayerIsAppliedOnlyOnceItIsSynced(t *testing.T) {
	daemon := new(recordingDiffer)
	differ, layer := syncingDiffer{daemon}, v1.Descriptor{Size: 7}

	applied, err := differ.Apply(t.Context(), layer, []mount.Mount{{Type: "ext4", Source: "/dev/mapper/layer"}})
	require.NoError(t, err)
	assert.Equal(t, layer, applied)
	assert.True(t, daemon.config.SyncFs)

	_, err = differ.Apply(t.Context(), layer, []mount.Mount{{Type: "bind", Source: filepath.Join(t.TempDir(), "absent")}})
	assert.ErrorIs(t, err, fs.ErrNotExist, "a failed sync must stop the commit")
}
