package docker

import (
	"context"

	"github.com/docker/docker/api/types/container"

	"github.com/criserver/criserver/internal/backend"
)

// Adopt implements backend.Adopter.
func (b *Backend) Adopt(ctx context.Context, ref backend.Ref) (layerDir string, err error) {
	d, err := b.daemon()
	if err != nil {
		return "", err
	}
	inspected, err := d.inspect(ctx, ref.ID)
	if err != nil {
		return "", err
	}
	info := d.newInfo(&container.CreateRequest{Config: inspected.Config, HostConfig: inspected.HostConfig})
	info.CgroupParent = d.cgroupParent(&backend.Pod{CgroupParent: info.CgroupParent})
	if !info.Pause {
		return d.layerDir(ctx, inspected), info.save(ref)
	}
	// A shim's group is its first container's ID unless an annotation names another. An adopted pod's key is
	// that ID, so the pod's new containers join the shim of its pause container, as in any pod of ours.
	info.ShimGroup = ref.ID
	return "", info.save(ref)
}
