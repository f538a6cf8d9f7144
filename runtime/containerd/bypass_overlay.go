package containerd

import (
	"os"
	"path/filepath"
	"slices"

	"github.com/containerd/containerd/v2/core/mount"
)

// withoutSync makes a writable overlay volatile, unless that is switched off. Unmounting it would otherwise sync
// the whole filesystem under it, for a layer that is never mounted again. Under load that takes tens of seconds
// (https://github.com/containerd/containerd/issues/7496).
func (b *Backend) withoutSync(mounts []mount.Mount) []mount.Mount {
	work := overlayDir(mounts, "workdir")
	if work == "" || !kernelAtLeast(5, 10) {
		return mounts
	}
	// The kernel marks a layer that was mounted volatile, and refuses to mount it again. After a start that
	// failed, nothing in the layer can be lost, so remove the mark from the snapshotter's directory.
	_ = os.RemoveAll(filepath.Join(work, "work", "incompat"))
	if b.options.SyncLayers {
		return mounts
	}
	mounts = slices.Clone(mounts)
	overlay := &mounts[len(mounts)-1]
	if !slices.Contains(overlay.Options, "volatile") && !slices.Contains(overlay.Options, "fsync=volatile") {
		overlay.Options = append(slices.Clip(overlay.Options), "volatile")
	}
	return mounts
}
