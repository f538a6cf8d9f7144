package containerd

import (
	"os"
	"path/filepath"
	"slices"

	"github.com/containerd/containerd/v2/core/mount"
)

// withoutSync makes a writable overlay volatile. Unmounting it would otherwise sync the whole filesystem
// under it, for a layer that is never mounted again. Under load that takes tens of seconds
// (https://github.com/containerd/containerd/issues/7496).
func withoutSync(mounts []mount.Mount) []mount.Mount {
	work := overlayOption(mounts, "workdir")
	if work == "" || !kernelAtLeast(5, 10) {
		return mounts
	}
	// The kernel marks a layer that was mounted volatile, and refuses to mount it again. After a start that
	// failed, nothing in the layer can be lost, so remove the mark from the snapshotter's directory.
	_ = os.RemoveAll(filepath.Join(work, "work", "incompat"))
	overlay := mounts[0]
	if !slices.Contains(overlay.Options, "volatile") && !slices.Contains(overlay.Options, "fsync=volatile") {
		overlay.Options = append(slices.Clip(overlay.Options), "volatile")
	}
	return []mount.Mount{overlay}
}
