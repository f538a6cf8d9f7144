package runtime

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/cridockerd"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/proto/statev1"
)

// Adoption gives records to the pods that cri-dockerd has left. It changes nothing of theirs, so its undo
// (adopt_undo.go) only deletes what it saved. A pod enters memory once all of its records are on disk.

type adoption struct {
	// waiting says why the first reconcile has not begun, while cri-dockerd holds it up.
	waiting atomic.Pointer[error]
	// refused says what the latest reconcile could not adopt, and why.
	refused atomic.Pointer[string]
}

func (s *Service) known(id string) bool {
	return s.pods.ByKey(id) != nil || s.containers.ByKey(id) != nil
}

// awaitCRIDockerd holds the first reconcile back until cri-dockerd has stopped. An empty list meanwhile would
// stay in kubelet's cache until its next relist, and it could start the pods again as soon as we were ready.
func (s *Service) awaitCRIDockerd(ctx context.Context) error {
	if !s.options.AdoptPods || s.reconciled.Load() {
		return nil
	}
	limited, cancel := context.WithTimeout(ctx, supervisorLimit)
	defer cancel()
	if pending, err := s.system.criDockerd.Pending(limited, s.known); err != nil || !pending {
		return err
	}
	defer s.adoption.waiting.Store(nil)
	for {
		err := s.system.criDockerd.Stopped(ctx)
		if err == nil {
			return nil
		}
		err = fmt.Errorf("no pod is adopted yet: %w", err)
		s.daemon.Stall(err)
		if s.adoption.waiting.Swap(&err) == nil {
			logrus.WithError(err).Warn("Waiting for cri-dockerd to stop")
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(reconnectEvery):
		}
	}
}

// adoptPods begins each reconcile, since a request that cri-dockerd sent before it stopped may land late.
// A pod that fails is left to the guard against other servers' pods. The caller holds s.reconciling.
func (s *Service) adoptPods(ctx context.Context) error {
	if !s.options.AdoptPods {
		return nil
	}
	pods, err := s.readCRIDockerd(ctx)
	if err != nil {
		return err
	}
	for i := range pods {
		pod := &pods[i]
		if pod.Refusal == nil {
			pod.Refusal = s.adoptPod(ctx, pod)
		}
		if errors.Is(pod.Refusal, errclass.Unavailable) || ctx.Err() != nil {
			return errors.Join(pod.Refusal, ctx.Err())
		}
	}
	refused := cridockerd.Summary(pods)
	if before := s.adoption.refused.Swap(&refused); refused != "" && (before == nil || *before != refused) {
		logrus.WithField("pods", refused).Error("Some of cri-dockerd's pods cannot be adopted, and are left as they are")
	}
	return nil
}

func (s *Service) readCRIDockerd(ctx context.Context) ([]cridockerd.Pod, error) {
	// This covers the reading of a whole node, on a daemon that may be slow.
	ctx, cancel := context.WithTimeout(ctx, 10*supervisorLimit)
	defer cancel()
	// Asking first keeps us from connecting to a socket on which systemd would start cri-dockerd for nothing.
	if pending, err := s.system.criDockerd.Pending(ctx, s.known); err != nil || !pending {
		return nil, err
	}
	if err := s.system.criDockerd.Stopped(ctx); err != nil {
		s.adoption.refused.Store(new(err.Error()))
		return nil, err
	}
	return s.system.criDockerd.Pods(ctx, s.daemon.Facts(), s.known)
}

func (s *Service) adoptPod(ctx context.Context, found *cridockerd.Pod) error {
	if found.Record == nil {
		return s.adoptLateContainers(ctx, found)
	}
	if s.pods.ByID(found.ID) != nil {
		// A pod of ours is not known by its ID, and a second record would hide it.
		return errors.New("only some of it is cri-dockerd's: criserver made the pod")
	}
	record := found.Record
	live := slices.ContainsFunc(found.Containers, func(c *statev1.Container) bool { return c.GetPhase() == statev1.Container_RUNNING })
	if live && record.GetPhase() == statev1.Pod_STOPPED {
		record.Phase = statev1.Pod_BROKEN
	}
	record.BootId, record.CgroupDriver, record.Namespaces = s.system.bootID, s.node.saved.Load().GetCgroupDriver(), &statev1.Namespaces{}
	if record.GetPhase() == statev1.Pod_READY {
		handler, _ := s.daemon.Facts().Handler(record.GetHandler()) // A pod whose runtime is unknown was refused.
		record.Runtime, record.Namespaces = keepRuntime(handler), s.ownNamespaces(record.GetKey(), record.GetConfig())
		s.sandbox.plan(record)
		if record.GetProcessLabel() == "" {
			// A privileged pause container has no label, and the pod's next container may not be privileged.
			labels, err := s.resolver.Confine.SELinux.PodLabels(nil)
			if err != nil {
				return err
			}
			defer labels.Release() // restorePod reserves it again.
			record.ProcessLabel, record.MountLabel = labels.Process, labels.Mount
		}
	}
	if err := s.saveAdoption(ctx, found); err != nil {
		return errors.Join(err, s.system.forget(s.options.RunDir, record, found.Containers))
	}
	// The containers come first: a check of a broken pod that seemed empty would free its address.
	p := newPod(record)
	for _, c := range found.Containers {
		s.takeUp(p, c)
	}
	delete(s.lost.pods, record.GetKey())
	s.restorePod(p, true)
	p.Log().WithField("containers", len(found.Containers)).Info("Pod is adopted")
	return nil
}

// saveAdoption saves the intent, then all that the pod needs, and then the commit.
func (s *Service) saveAdoption(ctx context.Context, found *cridockerd.Pod) error {
	record := found.Record
	record.Adopting = true
	if err := s.system.pods.Save(record); err != nil {
		return err
	}
	v := viewPod(record)
	if record.GetHasPause() {
		if _, err := s.adoptInDaemon(ctx, s.pauseRef(v)); err != nil {
			return err
		}
	}
	if record.GetPhase() == statev1.Pod_READY {
		if err := os.MkdirAll(filepath.Join(s.options.RunDir, v.GetKey()), 0o711); err != nil {
			return err
		}
		for name, content := range found.Files {
			if err := s.writePodFile(v, name, content); err != nil {
				return err
			}
		}
		if err := s.system.pinNamespaces(v.paths(), int(v.GetPausePid())); err != nil {
			return err
		}
	}
	for _, c := range found.Containers {
		if err := s.saveAdoptedContainer(ctx, c); err != nil {
			return err
		}
	}
	record.Adopting = false
	return s.system.pods.Save(record)
}

// saveAdoptedContainer writes the record last, so a container that has one is whole.
func (s *Service) saveAdoptedContainer(ctx context.Context, record *statev1.Container) (err error) {
	key := record.GetKey()
	if err := s.store.Containers.Create(key); err != nil {
		return err
	}
	if record.LayerDir, err = s.adoptInDaemon(ctx, backend.Ref{ID: key, Key: key, Dir: s.store.Containers.Dir(key)}); err != nil {
		return err
	}
	return s.system.containers.Save(record)
}

func (s *Service) adoptInDaemon(ctx context.Context, ref backend.Ref) (layerDir string, err error) {
	adopter, able := s.backend.(backend.Adopter)
	if !able {
		return "", errclass.Unsupported.Errorf("%s cannot adopt containers", s.traits.Name)
	}
	ctx, cancel := context.WithTimeout(ctx, supervisorLimit)
	defer cancel()
	return adopter.Adopt(ctx, ref)
}

// adoptLateContainers is for containers that cri-dockerd has added to a pod since it was adopted.
func (s *Service) adoptLateContainers(ctx context.Context, found *cridockerd.Pod) error {
	p := s.pods.ByKey(found.ID)
	if p == nil {
		return nil // It has just been removed, and the next reconcile gives these a pod of their own.
	}
	limited, cancel := context.WithTimeout(ctx, stuckAfter)
	defer cancel()
	unlock, err := p.Shared(limited)
	if err != nil {
		return errors.New("it is being stopped")
	}
	defer unlock()
	if p.Gone() {
		return nil
	}
	for _, record := range found.Containers {
		if err := s.saveAdoptedContainer(ctx, record); err != nil {
			return errors.Join(err, s.system.containers.Delete(record.GetKey()))
		}
		s.takeUp(p, record)
	}
	return nil
}

// takeUp also replaces a record that was lost, which start-up would otherwise rebuild as a broken one.
func (s *Service) takeUp(p *pod, record *statev1.Container) {
	delete(s.lost.containers, record.GetKey())
	delete(s.lost.podless, record.GetKey())
	s.restoreContainer(p, record)
}
