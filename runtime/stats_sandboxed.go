package runtime

import (
	"context"
	"errors"
	"time"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/stats"
)

// sandboxPatience keeps a sandbox that hangs from holding up the figures of the node's other containers.
const sandboxPatience = 5 * time.Second

var errShimSilent = errors.New("the pod's shim has yet to answer an earlier request")

// containerForStats lets the collector ask the backend about a container that runs in a sandbox.
func (s *Service) containerForStats(c *container) stats.Container {
	v := c.View()
	measured := stats.Container{PodID: v.GetPodId(), Status: v.status}
	if meter, able := s.backend.(backend.SandboxMeter); able && v.running() && s.sandboxed(c.pod.View()) {
		measured.AskSandbox = func() (backend.Usage, error) { return s.askSandbox(meter, c) }
	}
	return measured
}

// askSandbox waits for a shim that hangs only once, and not for each container at each call.
func (s *Service) askSandbox(meter backend.SandboxMeter, c *container) (backend.Usage, error) {
	if c.pod.shimSilent.Load() {
		return backend.Usage{}, errShimSilent
	}
	ctx, cancel := context.WithTimeout(context.Background(), sandboxPatience)
	defer cancel()
	usage, err := meter.Usage(ctx, s.ref(c))
	if err != nil && pastDeadline(ctx) && c.pod.shimSilent.CompareAndSwap(false, true) {
		go s.awaitShim(meter, c)
	}
	return usage, err
}

// awaitShim keeps one request open until it is answered, be that with an error.
func (s *Service) awaitShim(meter backend.SandboxMeter, c *container) {
	defer c.pod.shimSilent.Store(false)
	for silent := true; silent && !c.Gone() && c.View().running(); {
		silent = false
		s.runner.Background(func(ctx context.Context) {
			_, err := meter.Usage(ctx, s.ref(c))
			silent = err != nil && pastDeadline(ctx)
		})
	}
}

// pastDeadline reads the clock, because the daemon has the deadline too, and may give up before ctx ends.
func pastDeadline(ctx context.Context) bool {
	deadline, set := ctx.Deadline()
	return set && !time.Now().Before(deadline)
}
