package runtime

import (
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/criserver/criserver/internal/errclass"
)

// registry indexes pods and containers. Its lock is never held across I/O.
type registry struct {
	mu         sync.RWMutex
	pods       index[*pod]
	containers index[*container]
}

// index holds every object by key, and by ID those that callers may see.
type index[T comparable] struct {
	kind        string
	byKey, byID map[string]T
}

func (r *registry) init() {
	r.pods = index[*pod]{"pod sandbox", map[string]*pod{}, map[string]*pod{}}
	r.containers = index[*container]{"container", map[string]*container{}, map[string]*container{}}
}

// find takes an ID, or a prefix that only one object has.
func (x *index[T]) find(id string) (found T, err error) {
	if id == "" {
		return found, errclass.Invalid.Errorf("%s_id is required", strings.ReplaceAll(x.kind, " ", "_"))
	}
	switch matches := x.withPrefix(id); len(matches) {
	case 0:
		return found, errclass.NotFound.Errorf("%s %q not found", x.kind, id)
	case 1:
		return matches[0], nil
	default:
		return found, errclass.Invalid.Errorf("%d %s IDs begin with %q: give more digits", len(matches), x.kind, id)
	}
}

func (x *index[T]) withPrefix(prefix string) []T {
	if exact, found := x.byID[prefix]; found {
		return []T{exact}
	}
	var matches []T
	if prefix == "" {
		matches = make([]T, 0, len(x.byID))
	}
	for id, object := range x.byID {
		if strings.HasPrefix(id, prefix) {
			matches = append(matches, object)
		}
	}
	return matches
}

func (r *registry) addPod(p *pod) {
	r.mu.Lock()
	r.pods.byKey[p.key] = p
	r.mu.Unlock()
	r.showPod(p, p.view.Load())
}

func (r *registry) showPod(p *pod, view *podView) {
	r.mu.Lock()
	defer r.mu.Unlock()
	p.view.Store(view)
	if view.visible() {
		r.pods.byID[view.GetId()] = p
	}
}

func (r *registry) dropPod(p *pod) {
	r.mu.Lock()
	defer r.mu.Unlock()
	p.gone.Store(true)
	delete(r.pods.byKey, p.key)
	delete(r.pods.byID, p.view.Load().GetId())
}

func (r *registry) addContainer(c *container) {
	r.mu.Lock()
	r.containers.byKey[c.key] = c
	c.pod.containers[c] = struct{}{}
	r.mu.Unlock()
	r.showContainer(c, c.view.Load())
}

func (r *registry) showContainer(c *container, view *containerView) {
	r.mu.Lock()
	defer r.mu.Unlock()
	c.view.Store(view)
	if view.visible() {
		r.containers.byID[view.GetId()] = c
	}
}

func (r *registry) dropContainer(c *container) {
	r.mu.Lock()
	defer r.mu.Unlock()
	c.gone.Store(true)
	delete(r.containers.byKey, c.key)
	delete(r.containers.byID, c.view.Load().GetId())
	delete(c.pod.containers, c)
}

func (r *registry) findPod(id string) (*pod, error) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.pods.find(id)
}

func (r *registry) findContainer(id string) (*container, error) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.containers.find(id)
}

func (r *registry) podByKey(key string) *pod {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.pods.byKey[key]
}

func (r *registry) containerByKey(key string) *container {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.containers.byKey[key]
}

// byDaemonID finds what a daemon's event is about: a container, or the pod of a pause container.
func (r *registry) byDaemonID(id string) (*container, *pod) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.containers.byID[id], r.pods.byID[id]
}

func (r *registry) visiblePods(idPrefix string) []*pod {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.pods.withPrefix(idPrefix)
}

// visibleContainers returns the containers whose ID, and whose pod's ID, have these prefixes.
func (r *registry) visibleContainers(idPrefix, podPrefix string) []*container {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if podPrefix == "" {
		return r.containers.withPrefix(idPrefix)
	}
	var matches []*container
	for _, p := range r.pods.withPrefix(podPrefix) {
		for c := range p.containers {
			if v := c.view.Load(); v.visible() && strings.HasPrefix(v.GetId(), idPrefix) {
				matches = append(matches, c)
			}
		}
	}
	return matches
}

// all includes the objects that callers cannot see yet, as does containersOf.
func (r *registry) all() ([]*pod, []*container) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return slices.Collect(maps.Values(r.pods.byKey)), slices.Collect(maps.Values(r.containers.byKey))
}

func (r *registry) containersOf(p *pod) []*container {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return slices.Collect(maps.Keys(p.containers))
}

// findPod answers Unavailable while the daemon is away, when a state in memory may be stale.
func (s *Service) findPod(id string) (*pod, error) {
	if err := s.link.Err(); err != nil {
		return nil, err
	}
	return s.registry.findPod(id)
}

// findContainer is findPod for containers.
func (s *Service) findContainer(id string) (*container, error) {
	if err := s.link.Err(); err != nil {
		return nil, err
	}
	return s.registry.findContainer(id)
}

func (s *Service) findRunning(id string) (*container, error) {
	if err := s.link.Err(); err != nil {
		return nil, err
	}
	return s.registry.findRunning(id)
}

func (r *registry) findRunning(id string) (*container, error) {
	c, err := r.findContainer(id)
	if err != nil {
		return nil, err
	}
	if v := c.view.Load(); !v.running() {
		return nil, notRunning(v)
	}
	return c, nil
}

func notRunning(v *containerView) error {
	return errclass.WrongState.Errorf("container %s is not running: it is %s", v.GetId(), v.status.GetState())
}
