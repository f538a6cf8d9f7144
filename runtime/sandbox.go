package runtime

import (
	"context"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/lifecycle"
	"github.com/criserver/criserver/proto/statev1"
)

// A sandboxer makes the namespaces that a pod's containers share. There are two ways, and the daemon decides which.
type sandboxer interface {
	// plan completes a pod's first record.
	plan(record *statev1.Pod)
	// build makes the namespaces and connects them. Each side effect is in the record first.
	build(ctx context.Context, attempt *lifecycle.Attempt, p *pod) error
	// shmMounts gives a container the pod's /dev/shm, unless the daemon does.
	shmMounts(v *podView) []*runtimeapi.Mount
	// cgroupDriver returns the driver to use until the daemon names its own. saved is that of the last run.
	cgroupDriver(saved string) string
}

func newSandboxer(s *Service) sandboxer {
	if s.traits.JoinsByPath {
		return pinnedSandboxer{s}
	}
	return pauseSandboxer{s}
}

// sandboxed reports whether a pod runs under a kernel of its own. The record of an earlier release does not say.
func (s *Service) sandboxed(v *podView) bool {
	handler, _ := s.handlerOf(v)
	return handler.Sandboxed
}
