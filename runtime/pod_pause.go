package runtime

import (
	"context"
	"errors"
	"fmt"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/spec"
	"github.com/criserver/criserver/proto/statev1"
)

const (
	// A pause container takes the least CPU, and is the last thing in its pod that the OOM killer takes.
	pauseCPUShares = 2
	pauseOOMScore  = -998
)

type startedPause struct {
	id  string
	pid int
}

func (pause startedPause) record(r *statev1.Pod) {
	r.PauseId, r.PausePid = pause.id, int64(pause.pid)
	if r.Id == "" {
		r.Id = pause.id
	}
}

func (s *Service) pauseRef(v *podView) backend.Ref {
	return backend.Ref{ID: v.GetPauseId(), Key: v.GetKey(), Dir: s.store.Pods.Dir(v.GetKey())}
}

// startPause gives a pause container to a pod whose record already says that it has one.
func (s *Service) startPause(ctx context.Context, p *pod) error {
	pause, err := s.runPause(ctx, p.view.Load(), nil)
	if err != nil {
		return err
	}
	return s.intendPod(p, pause.record)
}

// runPause changes no record, so it can run beside CNI. If made is ready to receive, it may get the
// container before it has started.
func (s *Service) runPause(ctx context.Context, v *podView, made chan<- startedPause) (startedPause, error) {
	request, err := s.planPause(ctx, v)
	if err != nil {
		return startedPause{}, err
	}
	ref := request.Ref
	if ref.ID, err = s.backend.CreatePause(ctx, request); err != nil {
		return startedPause{}, fmt.Errorf("create the pause container: %w", err)
	}
	started, err := s.backend.StartTask(ctx, ref, func(pid int) {
		select {
		case made <- startedPause{ref.ID, pid}:
		default:
		}
	})
	if err != nil {
		return startedPause{}, fmt.Errorf("start the pause container: %w", err)
	}
	if started.Phase != backend.Running {
		return startedPause{}, fmt.Errorf("the pause container exited at once, with code %d (check --pod-infra-container-image)", started.ExitCode)
	}
	return startedPause{ref.ID, started.PID}, nil
}

func (s *Service) planPause(ctx context.Context, v *podView) (*backend.Pause, error) {
	image, err := s.options.Images.Pause(ctx, v.GetHandler())
	if err != nil {
		return nil, err
	}
	pause := &backend.Pause{Process: backend.Process{
		Ref: s.pauseRef(v), Pod: v.forBackend(), Image: image, Labels: s.pauseLabels(v),
		Env: spec.Env(nil, image.Config, v.GetHostname()), WorkingDir: spec.WorkingDir(nil, image.Config),
		Resources: &runtimeapi.LinuxContainerResources{CpuShares: pauseCPUShares, OomScoreAdj: max(pauseOOMScore, s.limits.LeastOOMScore)},
	}}
	if handler, _ := s.link.Facts().Handler(v.GetHandler()); handler.Sandboxed && s.traits.JoinsByPath {
		pause.Mounts = s.podMounts(v, true)
	}
	if pause.Args, err = spec.Args(nil, image.Config); err != nil {
		return nil, errclass.WrongState.Errorf("the pause image has no command (check --pod-infra-container-image)")
	}
	if pause.User, err = s.users.Resolve(ctx, image, v.security(), ""); err != nil {
		return nil, err
	}
	pause.Security, err = s.confine.Pause(v.security(), v.selinux())
	return pause, err
}

// ensurePause starts a pause container when the first container asks for the pod's PID namespace.
// The caller shares the pod's lock.
func (s *Service) ensurePause(ctx context.Context, p *pod) error {
	return p.pauseLock.exclusive(ctx, func() error {
		if p.view.Load().GetPausePid() != 0 {
			return nil
		}
		if err := s.removePause(ctx, p); err != nil { // A crash may have left half of one.
			return err
		}
		if err := s.intendPod(p, func(r *statev1.Pod) { r.HasPause = true }); err != nil {
			return err
		}
		if err := s.startPause(ctx, p); err != nil {
			return errors.Join(err, s.removePause(ctx, p))
		}
		return nil
	})
}

func (s *Service) removePause(ctx context.Context, p *pod) error {
	v := p.view.Load()
	if !v.GetHasPause() {
		return nil
	}
	// Its start may have hung, and the daemon removes no container that it is starting.
	defer keepAborting(ctx, 0, func(ctx context.Context, _ bool) { s.backend.AbortStart(ctx, s.pauseRef(v)) })()
	if err := s.backend.Remove(ctx, s.pauseRef(v)); err != nil {
		return fmt.Errorf("remove the pause container: %w", err)
	}
	s.notePod(p, func(r *statev1.Pod) { r.HasPause, r.PauseId, r.PausePid = false, "", 0 })
	return nil
}
