package containerd

import (
	"slices"
	"testing"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/stretchr/testify/assert"
)

func TestMountsOfEachSnapshotter(t *testing.T) {
	dir := t.TempDir()
	layer := mount.Mount{Type: "erofs", Source: "/1/layer.erofs", Options: []string{"ro", "loop"}}
	upper := []string{"workdir=" + dir + "/work", "upperdir=" + dir + "/fs"}
	for name, test := range map[string]struct {
		mounts            []mount.Mount
		layerDir          string
		managed, volatile bool
	}{
		"none":      {},
		"native":    {mounts: []mount.Mount{{Type: "bind", Source: dir}}, layerDir: dir},
		"overlayfs": {mounts: []mount.Mount{{Type: "overlay", Options: upper}}, layerDir: dir + "/fs", volatile: true},
		"erofs":     {mounts: []mount.Mount{layer, {Type: "format/mkdir/overlay", Options: upper}}, layerDir: dir + "/fs", managed: true, volatile: true},
		"erofs with default_size": {
			mounts: []mount.Mount{
				{Type: "mkfs/ext4", Source: dir + "/rwlayer.img"}, layer,
				{Type: "format/mkdir/overlay", Options: []string{"workdir={{ mount 0 }}/work", "upperdir={{ mount 0 }}/upper"}},
			},
			layerDir: dir, managed: true,
		},
	} {
		t.Run(name, func(t *testing.T) {
			assert.Equal(t, test.layerDir, layerDir(test.mounts))
			assert.Equal(t, test.managed, needsMountManager(test.mounts))
			changed := new(Backend).withoutSync(test.mounts)
			assert.Len(t, changed, len(test.mounts))
			for i, m := range changed {
				assert.Equal(t, test.volatile && i == len(changed)-1, slices.Contains(m.Options, "volatile"))
				assert.NotContains(t, test.mounts[i].Options, "volatile", "the mounts are kept for another try")
			}
		})
	}
}
