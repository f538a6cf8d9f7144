package runtime

import (
	"context"
	"errors"
	"fmt"
	"time"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/nri"
	"github.com/criserver/criserver/proto/statev1"
)

// pluginUpdateLimit ends the deadlock of two new containers whose plugins each update the other.
const pluginUpdateLimit = 10 * time.Second

// nriHost is the core as NRI plugins see it.
type nriHost struct{ s *Service }

// Snapshot includes what plugins were told of but callers cannot see yet, so that a joining plugin misses nothing.
func (h nriHost) Snapshot() (pods []*statev1.Pod, containers []*statev1.Container) {
	allPods, allContainers := h.s.registry.all()
	for _, p := range allPods {
		if v := p.view.Load(); v.visible() || p.announced.Load() {
			pods = append(pods, v.Pod)
		}
	}
	for _, c := range allContainers {
		if v := c.view.Load(); v.visible() || c.announced.Load() {
			containers = append(containers, v.Container)
		}
	}
	return pods, containers
}

func (h nriHost) Update(ctx context.Context, update nri.Update) error {
	return h.s.applyUpdates(ctx, []nri.Update{update})
}

func (s *Service) createInDaemon(ctx context.Context, c *container, plan *backend.Container) (string, error) {
	if s.plugins == nil {
		return s.backend.Create(ctx, plan)
	}
	return s.backend.(backend.SpecEditor).CreateEdited(ctx, plan, s.adjuster(ctx, c))
}

// adjuster lets plugins edit a new container's spec, and records what they made of it.
func (s *Service) adjuster(ctx context.Context, c *container) func(*specs.Spec) error {
	return func(spec *specs.Spec) error {
		others, err := s.plugins.Creating(ctx, c.pod.view.Load().Pod, c.view.Load().Container, spec, func(adjusted *statev1.Container) {
			s.registry.showContainer(c, viewContainer(adjusted))
			c.announced.Store(true)
		})
		if err != nil {
			return err
		}
		return s.applyUpdates(ctx, others)
	}
}

func (s *Service) applyUpdates(ctx context.Context, updates []nri.Update) error {
	var failures []error
	for _, update := range updates {
		// With NRI a container's key is its ID, and finds one that is still hidden.
		c := s.registry.containerByKey(update.ContainerID)
		if c == nil {
			continue
		}
		// A plugin cannot know that a container has just ended.
		if err := errclass.WrongState.Ignore(s.applyUpdate(ctx, c, update)); err != nil && !update.MayFail {
			failures = append(failures, fmt.Errorf("an NRI plugin's update: %w", err))
		}
	}
	return errors.Join(failures...)
}

func (s *Service) applyUpdate(ctx context.Context, c *container, update nri.Update) error {
	// Only a create waits for another container's lock while it holds its own.
	if !c.view.Load().visible() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, pluginUpdateLimit)
		defer cancel()
	}
	return s.updateResources(ctx, c, update.Resources)
}

// announceStop tells the plugins of a pod's stop once, however many tries the stop takes. A stop that
// recovery finishes before NRI is running is announced with the next stop or removal of the pod.
func (s *Service) announceStop(ctx context.Context, p *pod) {
	switch v := p.view.Load(); {
	case v.GetNriStopPending() && s.plugins.Running():
		s.plugins.StopPod(ctx, v.Pod)
		s.notePod(p, func(r *statev1.Pod) { r.NriStopPending = false })
	case p.announced.Load() && !v.visible():
		s.plugins.StopPod(ctx, v.Pod)
	}
}

// applyUpdatesSoon is for a caller that holds a container's lock, and cannot fail.
func (s *Service) applyUpdatesSoon(updates []nri.Update) {
	if len(updates) == 0 {
		return
	}
	go s.background(func(ctx context.Context) {
		if err := s.applyUpdates(ctx, updates); err != nil {
			logrus.WithError(err).Warn("Could not apply an update")
		}
	})
}
