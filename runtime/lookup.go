package runtime

import (
	"strings"

	"github.com/criserver/criserver/internal/errclass"
)

// findPod answers Unavailable while the daemon is away, when a state in memory may be stale.
func (s *Service) findPod(id string) (*pod, error) {
	if err := s.daemon.Err(); err != nil {
		return nil, err
	}
	return s.pods.Find(id)
}

// findContainer is findPod for containers.
func (s *Service) findContainer(id string) (*container, error) {
	if err := s.daemon.Err(); err != nil {
		return nil, err
	}
	return s.containers.Find(id)
}

func (s *Service) findRunning(id string) (*container, error) {
	if err := s.daemon.Err(); err != nil {
		return nil, err
	}
	return s.running(id)
}

// running is findRunning for a call that has been let in already.
func (s *Service) running(id string) (*container, error) {
	c, err := s.containers.Find(id)
	if err != nil {
		return nil, err
	}
	if v := c.View(); !v.running() {
		return nil, notRunning(v)
	}
	return c, nil
}

func notRunning(v *containerView) error {
	return errclass.WrongState.Errorf("container %s is not running: it is %s", v.GetId(), v.status.GetState())
}

// visibleContainers returns the containers whose ID, and whose pod's ID, have these prefixes.
func (s *Service) visibleContainers(idPrefix, podPrefix string) []*container {
	if podPrefix == "" {
		return s.containers.WithPrefix(idPrefix)
	}
	var matches []*container
	for _, p := range s.pods.WithPrefix(podPrefix) {
		for _, c := range p.containers() {
			if v := c.View(); v.Visible() && strings.HasPrefix(v.GetId(), idPrefix) {
				matches = append(matches, c)
			}
		}
	}
	return matches
}
