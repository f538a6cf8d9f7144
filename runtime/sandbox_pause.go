package runtime

import (
	"cmp"
	"context"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/lifecycle"
	"github.com/criserver/criserver/proto/statev1"
)

// A pauseSandboxer lets a pause container make the namespaces, and pins that one's so that they outlive
// it until CNI DEL. This is the way on Docker, whose containers can join only another container.
type pauseSandboxer struct{ *Service }

// plan leaves the pod's ID empty: it will be the pause container's.
func (pauseSandboxer) plan(record *statev1.Pod) {
	record.HasPause = true
	record.Namespaces.Uts = "" // Containers inherit the pause container's hostname, but do not share its namespace.
}

// build connects the pause container's namespaces as soon as they exist, while the daemon finishes starting it.
func (s pauseSandboxer) build(ctx context.Context, attempt *lifecycle.Attempt, p *pod) error {
	attempt.Stage(startingPause)
	starting := s.beginPause(ctx, p.View())
	waitForProcess := starting.waitCreated
	if p.View().GetRuntime().GetSandboxed() {
		waitForProcess = starting.wait // Before its start has finished, a sandbox may have yet to enter its namespaces.
	}
	pause, err := waitForProcess()
	if err != nil {
		return err
	}
	connectErr := s.connectPause(ctx, attempt, p, pause)
	attempt.Stage(startingPause)
	_, startErr := starting.wait()
	return cmp.Or(startErr, connectErr) // A failed start explains a failure to connect, so its error comes first.
}

func (s pauseSandboxer) connectPause(ctx context.Context, attempt *lifecycle.Attempt, p *pod, pause pauseProcess) error {
	if err := s.pods.Intend(p, pause.record); err != nil {
		return err
	}
	if err := s.system.pinNamespaces(p.View().paths(), pause.pid); err != nil {
		return err
	}
	return s.connectPod(ctx, attempt, p)
}

// shmMounts returns none: the daemon shares the pause container's /dev/shm with its IPC namespace.
func (pauseSandboxer) shmMounts(*podView) []*runtimeapi.Mount { return nil }

func (pauseSandboxer) cgroupDriver(saved string) string { return saved }
