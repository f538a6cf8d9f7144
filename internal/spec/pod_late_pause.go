package spec

import (
	"context"
	"path"
	"strings"

	"github.com/criserver/criserver/internal/backend"
)

// LatePause resolves a pause container that starts while its pod's containers run.
//
// The OCI runtime needs some megabytes and some CPU time in the new container's cgroup. Under the pod's
// limits, that could get a workload OOM-killed or throttled. So if the pod has limits, this container's
// cgroup goes beside the pod's. cAdvisor finds the pod by the container's labels, wherever it is.
func (r *Resolver) LatePause(ctx context.Context, pod Pod) (*backend.Pause, error) {
	if limits := pod.Config.GetLinux().GetResources(); limits.GetMemoryLimitInBytes() > 0 || limits.GetCpuQuota() > 0 {
		beside := *pod.Pod
		beside.CgroupParent = cgroupAbove(pod.CgroupDriver, pod.CgroupParent)
		pod.Pod = &beside
	}
	pause, err := r.Pause(ctx, pod)
	if err != nil {
		return nil, err
	}
	pause.Resources.CpuShares = 0 // With the least share, its start would starve beside a busy workload.
	return pause, nil
}

// cgroupAbove returns the parent of a pod's cgroup, in the driver's form. In place of the root it returns
// "", the backend's default.
func cgroupAbove(driver, cgroup string) string {
	if driver != backend.Systemd {
		return strings.TrimSuffix(path.Dir(path.Join("/", cgroup)), "/")
	}
	if end := strings.LastIndex(cgroup, "-"); end > 0 {
		return cgroup[:end] + ".slice"
	}
	return ""
}
