package docker

import "context"

// guardShim keeps the pod's shim from being replaced during a start. The pause container is its first task.
func (d *daemon) guardShim(ctx context.Context, info containerInfo) (release func()) {
	if d.containerd == nil || info.ShimGroup == "" || info.Pause {
		return func() {}
	}
	return d.containerd.Shim(info.ShimGroup).GuardSocket(ctx)
}
