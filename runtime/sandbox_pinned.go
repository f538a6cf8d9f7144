package runtime

import (
	"cmp"
	"context"

	"github.com/coreos/go-systemd/v22/util"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/lifecycle"
	"github.com/criserver/criserver/proto/statev1"
)

// A pinnedSandboxer makes the namespaces itself, and pins them at paths that containers join. Most pods
// then need no pause container. This is the way on containerd.
type pinnedSandboxer struct{ *Service }

func (s pinnedSandboxer) plan(record *statev1.Pod) {
	sharedPID := record.GetConfig().GetLinux().GetSecurityContext().GetNamespaceOptions().GetPid() == runtimeapi.NamespaceMode_POD
	record.Id = record.GetKey()
	record.HasPause = sharedPID || s.options.AlwaysPause || record.GetRuntime().GetSandboxed()
	if record.GetNamespaces().GetIpc() != "" {
		record.ShmPath = s.shmPath(record.GetKey())
	}
}

func (s pinnedSandboxer) build(ctx context.Context, attempt *lifecycle.Attempt, p *pod) error {
	v := p.View()
	attempt.Stage("creating its namespaces")
	if err := s.system.createNamespaces(v.paths(), v.GetHostname(), v.security().GetNamespaceOptions().GetUsernsOptions()); err != nil {
		return err
	}
	if uid, gid := v.hostRoot(); v.GetShmPath() != "" {
		if err := s.system.mountShm(v.GetShmPath(), uid, gid, v.GetMountLabel()); err != nil {
			return err
		}
	}
	if v.GetHasPause() && !v.GetRuntime().GetSandboxed() {
		return s.connectBesidePause(ctx, attempt, p)
	}
	if err := s.connectPod(ctx, attempt, p); err != nil || !v.GetHasPause() {
		return err
	}
	// A sandboxed runtime copies the network's configuration as it starts, so it comes second.
	attempt.Stage(startingPause)
	return s.addPause(ctx, p)
}

// connectBesidePause runs CNI while the pause container starts.
func (s pinnedSandboxer) connectBesidePause(ctx context.Context, attempt *lifecycle.Attempt, p *pod) error {
	starting := s.beginPause(ctx, p.View())
	connectErr := s.connectPod(ctx, attempt, p)
	attempt.Stage(startingPause)
	pause, pauseErr := starting.wait()
	if err := cmp.Or(connectErr, pauseErr); err != nil {
		return err
	}
	s.pods.Amend(p, pause.record)
	return nil
}

func (pinnedSandboxer) shmMounts(v *podView) []*runtimeapi.Mount {
	return []*runtimeapi.Mount{{ContainerPath: "/dev/shm", HostPath: cmp.Or(v.GetShmPath(), "/dev/shm")}}
}

// cgroupDriver makes the choice, since the daemon has no say.
func (s pinnedSandboxer) cgroupDriver(saved string) string {
	usual := backend.Cgroupfs
	if util.IsRunningSystemd() {
		usual = backend.Systemd
	}
	return cmp.Or(s.options.CgroupDriver, saved, usual)
}
