package runtime

import (
	"context"
	"time"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/stats"
)

// sandboxPatience keeps a sandbox that hangs from holding up the figures of the node's other containers.
const sandboxPatience = 5 * time.Second

// containerForStats lets the collector ask the backend about a container that runs in a sandbox.
func (s *Service) containerForStats(c *container) stats.Container {
	v := c.View()
	measured := stats.Container{PodID: v.GetPodId(), Status: v.status}
	if meter, able := s.backend.(backend.SandboxMeter); able && v.running() && s.sandboxed(c.pod.View()) {
		measured.AskSandbox = func() (backend.Usage, error) {
			ctx, cancel := context.WithTimeout(context.Background(), sandboxPatience)
			defer cancel()
			return meter.Usage(ctx, s.ref(c))
		}
	}
	return measured
}
