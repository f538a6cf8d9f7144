package runtime

import (
	"cmp"
	"context"

	"github.com/criserver/criserver/proto/statev1"
)

// Each function here needs the container's lock.

// beginOOMWatch comes before the start, so that no kill can be missed.
func (s *Service) beginOOMWatch(ctx context.Context, c *container) (oomWatch, error) {
	group, err := s.backend.Cgroup(ctx, s.ref(c))
	if err != nil {
		return nil, err
	}
	// The count is nearly always zero, which was saved with the intent to start.
	killsBefore := s.system.prepareOOMWatch(group)
	if killsBefore > 0 {
		s.containers.Record(c, func(r *statev1.Container) { r.OomKillsBefore = &killsBefore })
	}
	c.oom = s.system.watchOOM(group, &killsBefore)
	return c.oom, nil
}

// refreshOOMWatch takes a look at the container's cgroup. After our restart it begins the watch again.
func (s *Service) refreshOOMWatch(ctx context.Context, c *container) {
	if c.oom != nil {
		c.oom.Refresh()
	} else if group, err := s.backend.Cgroup(ctx, s.ref(c)); err == nil { // Otherwise the next check tries again.
		c.oom = s.system.watchOOM(group, cmp.Or(c.View().OomKillsBefore, group.OOMKillsBefore))
	}
}

// endOOMWatch reports whether the kernel shows an OOM kill in a container that has exited.
func (c *container) endOOMWatch(unexplainedKill bool) bool {
	watch := c.oom
	c.oom = nil
	return watch != nil && watch.End(unexplainedKill)
}

func (c *container) closeOOMWatch() {
	if c.oom != nil {
		c.oom.Close()
		c.oom = nil
	}
}
