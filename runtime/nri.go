package runtime

import (
	"context"
	"encoding/json"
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
	for _, p := range h.s.pods.All() {
		if v := p.View(); v.Visible() || p.knownToPlugins.Load() {
			pods = append(pods, v.Pod)
		}
	}
	for _, c := range h.s.containers.All() {
		if v := c.View(); v.Visible() || c.knownToPlugins.Load() {
			containers = append(containers, v.Container)
		}
	}
	return pods, containers
}

func (h nriHost) Update(ctx context.Context, update nri.Update) error {
	return h.s.applyUpdates(ctx, []nri.Update{update})
}

func (h nriHost) Process(ctx context.Context, record *statev1.Container) (*specs.Process, error) {
	described, err := h.s.backend.Describe(ctx, backend.Ref{ID: record.GetId(), Key: record.GetKey(), Dir: h.s.store.Containers.Dir(record.GetKey())})
	if err != nil {
		return nil, err
	}
	description := backend.Description{Spec: &specs.Spec{Process: &specs.Process{}}}
	if err := json.Unmarshal(described, &description); err != nil {
		return nil, err
	}
	return description.Spec.Process, nil
}

// enablePlugins prepares NRI, which starts with the first connection.
func (s *Service) enablePlugins() error {
	editor, able := s.backend.(backend.SpecEditor)
	if !able {
		return errclass.Unsupported.Errorf("--nri-socket needs --backend containerd: %s does not let us edit a container's OCI spec", s.traits.Name)
	}
	s.specEditor, s.plugins = editor, nri.New(s.options.NRISocket, s.options.Version, s.options.CDISpecDirs, nriHost{s})
	return nil
}

// createWithPlugins creates a container in the daemon. If NRI is on, its plugins first edit the spec.
func (s *Service) createWithPlugins(ctx context.Context, c *container, request *backend.Container) (id string, err error) {
	if s.plugins == nil {
		return s.backend.Create(ctx, request)
	}
	return s.specEditor.CreateEdited(ctx, request, func(spec *specs.Spec) error { return s.adjust(ctx, c, spec) })
}

// adjust lets plugins edit a new container's spec, and records what they made of it.
func (s *Service) adjust(ctx context.Context, c *container, spec *specs.Spec) error {
	others, err := s.plugins.Creating(ctx, c.pod.View().Pod, c.View().Container, spec, func(adjusted *statev1.Container) {
		s.containers.Amend(c, func(r *statev1.Container) { r.Resources, r.NriView = adjusted.GetResources(), adjusted.GetNriView() })
		c.knownToPlugins.Store(true)
	})
	if err != nil {
		return err
	}
	return s.applyUpdates(ctx, others)
}

func (s *Service) applyUpdates(ctx context.Context, updates []nri.Update) error {
	var failures []error
	for _, update := range updates {
		// With NRI a container's key is its ID, and finds one that is still hidden.
		c := s.containers.ByKey(update.ContainerID)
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
	if !c.View().Visible() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, pluginUpdateLimit)
		defer cancel()
	}
	return s.updateResources(ctx, c, update.Resources)
}

// applyUpdatesSoon is for a caller that holds a container's lock, and cannot fail.
func (s *Service) applyUpdatesSoon(updates []nri.Update) {
	if len(updates) == 0 {
		return
	}
	go s.runner.Background(func(ctx context.Context) {
		if err := s.applyUpdates(ctx, updates); err != nil {
			logrus.WithError(err).Warn("Could not apply an update")
		}
	})
}
