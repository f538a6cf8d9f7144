package containerd

import (
	"context"
	"fmt"
	"time"

	cgroup1 "github.com/containerd/cgroups/v3/cgroup1/stats"
	cgroup2 "github.com/containerd/cgroups/v3/cgroup2/stats"
	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/typeurl/v2"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

var _ backend.SandboxMeter = (*Backend)(nil)

// Usage implements backend.SandboxMeter. A shim answers in the terms of the cgroup version that it chooses.
func (b *Backend) Usage(ctx context.Context, ref backend.Ref) (backend.Usage, error) {
	reply, err := b.api.Tasks.Metrics(ctx, &tasksapi.MetricsRequest{Filters: []string{"id==" + ref.ID}})
	if err != nil {
		return backend.Usage{}, containerdapi.Failure("ask for the container's figures", err)
	}
	if len(reply.GetMetrics()) == 0 { // containerd only logs a shim's error.
		return backend.Usage{}, fmt.Errorf("the shim gave no figures for container %s", ref.ID)
	}
	figures, err := typeurl.UnmarshalAny(reply.GetMetrics()[0].GetData())
	if err != nil {
		return backend.Usage{}, fmt.Errorf("read the figures of container %s: %w", ref.ID, err)
	}
	switch figures := figures.(type) {
	case *cgroup1.Metrics:
		memory := figures.GetMemory()
		return backend.Usage{
			CPU: time.Duration(figures.GetCPU().GetUsage().GetTotal()), Threads: figures.GetPids().GetCurrent(),
			Memory: memory.GetUsage().GetUsage(), InactiveFile: memory.GetTotalInactiveFile(), RSS: memory.GetTotalRSS(),
			PageFaults: memory.GetTotalPgFault(), MajorFaults: memory.GetTotalPgMajFault(),
		}, nil
	case *cgroup2.Metrics:
		memory := figures.GetMemory()
		return backend.Usage{
			CPU: time.Duration(figures.GetCPU().GetUsageUsec()) * time.Microsecond, Threads: figures.GetPids().GetCurrent(),
			Memory: memory.GetUsage(), InactiveFile: memory.GetInactiveFile(), RSS: memory.GetAnon(),
			PageFaults: memory.GetPgfault(), MajorFaults: memory.GetPgmajfault(),
		}, nil
	}
	return backend.Usage{}, fmt.Errorf("the shim gave the figures of container %s as %T", ref.ID, figures)
}
