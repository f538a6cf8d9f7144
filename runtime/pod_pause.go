package runtime

import (
	"cmp"
	"context"
	"fmt"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/proto/statev1"
)

const startingPause = "starting its pause container"

// pauseProcess is a pause container that has a process.
type pauseProcess struct {
	id  string
	pid int
}

func (pause pauseProcess) record(r *statev1.Pod) {
	r.PauseId, r.PausePid = pause.id, int64(pause.pid)
	r.Id = cmp.Or(r.Id, pause.id)
}

// A pauseStart is the create and start of a pause container, which run beside CNI and change no record.
type pauseStart struct {
	created chan pauseProcess
	// done closes once started and err are set.
	done    chan struct{}
	started pauseProcess
	err     error
}

// beginPause is for a pod whose record already says that it has a pause container. The caller must call
// wait before it returns, or an undo could overtake the create.
func (s *Service) beginPause(ctx context.Context, v *podView) *pauseStart {
	start := &pauseStart{created: make(chan pauseProcess, 1), done: make(chan struct{})}
	go func() {
		defer close(start.done)
		start.started, start.err = s.createAndStartPause(ctx, v, start.created)
	}()
	return start
}

func (start *pauseStart) wait() (pauseProcess, error) {
	<-start.done
	return start.started, start.err
}

// waitCreated returns as soon as the process has its namespaces. The start can still fail after that.
func (start *pauseStart) waitCreated() (pauseProcess, error) {
	select {
	case pause := <-start.created:
		return pause, nil
	case <-start.done:
		return start.started, start.err
	}
}

func (s *Service) resolvePause(ctx context.Context, v *podView) (*backend.Pause, error) {
	inPod, err := s.podForSpec(v, true)
	if err != nil {
		return nil, err
	}
	return s.resolver.Pause(ctx, inPod)
}

func (s *Service) createAndStartPause(ctx context.Context, v *podView, created chan<- pauseProcess) (pauseProcess, error) {
	request, err := s.resolvePause(ctx, v)
	if err != nil {
		return pauseProcess{}, err
	}
	return s.runPause(ctx, v, request, created)
}

func (s *Service) runPause(ctx context.Context, v *podView, request *backend.Pause, created chan<- pauseProcess) (_ pauseProcess, err error) {
	ref := s.pauseRef(v)
	request.Ref, request.Labels, request.Sysctls = ref, s.pauseLabels(v), s.guestSysctls(v)
	if ref.ID, err = s.backend.CreatePause(ctx, request); err != nil {
		return pauseProcess{}, fmt.Errorf("create the pause container: %w", err)
	}
	started, err := s.startInDaemon(ctx, ref, func(pid int) {
		select {
		case created <- pauseProcess{ref.ID, pid}:
		default:
		}
	})
	if err != nil {
		return pauseProcess{}, fmt.Errorf("start the pause container: %w", err)
	}
	if started.Phase != backend.Running {
		return pauseProcess{}, fmt.Errorf("the pause container exited at once, with code %d (check --pod-infra-container-image)", started.ExitCode)
	}
	return pauseProcess{ref.ID, started.PID}, nil
}

// addPause gives a pod its pause container, waits for it, and saves its ID.
func (s *Service) addPause(ctx context.Context, p *pod) error {
	pause, err := s.createAndStartPause(ctx, p.View(), nil)
	if err != nil {
		return err
	}
	return s.pods.Intend(p, pause.record)
}

func (s *Service) pauseRef(v *podView) backend.Ref {
	return backend.Ref{ID: v.GetPauseId(), Key: v.GetKey(), Dir: s.store.Pods.Dir(v.GetKey())}
}

// takePauseLock interrupts a late pause container's start that keeps the lock from it.
func (s *Service) takePauseLock(ctx context.Context, p *pod) (unlock func(), err error) {
	defer s.interruptLatePause(ctx, p, 0)()
	return p.pauseLock.Exclusive(ctx)
}

func (s *Service) lockAndRemovePause(ctx context.Context, p *pod) error {
	unlock, err := s.takePauseLock(ctx, p)
	if err != nil {
		return err
	}
	defer unlock()
	return s.removePause(ctx, p)
}

// removePause needs pauseLock.
func (s *Service) removePause(ctx context.Context, p *pod) error {
	v := p.View()
	if !v.GetHasPause() {
		return nil
	}
	if err := s.destroyPause(ctx, v); err != nil {
		return err
	}
	s.pods.Record(p, func(r *statev1.Pod) { r.HasPause, r.PauseOptional, r.PauseId, r.PausePid = false, false, "", 0 })
	return nil
}

// removeStrayPause is for a stopped pod whose pause container was made by a request that landed after the stop.
func (s *Service) removeStrayPause(p *pod) {
	s.runner.Background(func(ctx context.Context) {
		unlock, err := p.Exclusive(ctx)
		if err != nil {
			return
		}
		defer unlock()
		if err := s.destroyPause(ctx, p.View()); err != nil && ctx.Err() == nil {
			p.Log().WithError(err).Warn("Will check the pod sandbox again")
		}
	})
}

// destroyPause changes no record.
func (s *Service) destroyPause(ctx context.Context, v *podView) error {
	// Its start may have hung, and the daemon removes no container that it is starting.
	defer keepAborting(ctx, 0, func(ctx context.Context, _ bool) { s.backend.AbortStart(ctx, s.pauseRef(v)) })()
	if err := s.backend.Remove(ctx, s.pauseRef(v)); err != nil {
		return fmt.Errorf("remove the pause container: %w", err)
	}
	return nil
}
