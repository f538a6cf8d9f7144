package containerd

import (
	"context"
	"fmt"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/internal/host/cgroup"
)

// Cgroup implements backend.Containers.
func (b *Backend) Cgroup(ctx context.Context, ref backend.Ref) (backend.Cgroup, error) {
	c, s, err := b.open(ctx, ref)
	if err != nil || s.sandboxed {
		return backend.Cgroup{}, err
	}
	group := s.onHost.Cgroup
	if started := c.cached().task; started != nil && started.OOM.HasKillsBefore {
		group.OOMKillsBefore = &started.OOM.KillsBefore
	}
	return group, nil
}

// countedOOMKill reads the counter of an ended task's cgroup. A containerd that restarts deletes the task,
// and the cgroup with it, before the core can look.
func (t *taskInfo) countedOOMKill() bool {
	if t == nil || t.OOM.Path == "" {
		return false
	}
	kills, _ := cgroup.At(t.OOM.Path).OOMKills() // systemd has removed a scope by now.
	return kills > 0
}

// limitHugePages writes the limits that runc's update ignores (update.go in opencontainers/runc).
func limitHugePages(s *settings, limits []*runtimeapi.HugepageLimit) error {
	if err := cgroup.At(s.onHost.Cgroup.Path).Apply(cgroup.HugePageSettings(limits)); err != nil {
		return fmt.Errorf("limit the container's huge pages: %w", err)
	}
	return nil
}

// checkJoinedProcess makes sure that the PID by which the spec names a PID namespace is still the
// process that the core meant. If that has ended, the PID may by now be any process's.
func checkJoinedProcess(s *settings) error {
	if s.joinID != "" && !s.sandboxed && !host.InContainer(s.joinPID, s.joinID) {
		return errclass.WrongState.Errorf("container %s, whose PID namespace is to be joined, has ended", s.joinID)
	}
	return nil
}
