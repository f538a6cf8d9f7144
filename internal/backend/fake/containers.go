package fake

import (
	"context"
	"encoding/json"
	"maps"
	"path"
	"path/filepath"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/crilog"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/state"
)

// CreatePause implements backend.Containers.
func (b *Backend) CreatePause(ctx context.Context, pause *backend.Pause) (string, error) {
	return ask(ctx, b, "CreatePause", func(d *Daemon) (string, error) { return d.create(&pause.Process) })
}

// Create implements backend.Containers.
func (b *Backend) Create(ctx context.Context, request *backend.Container) (string, error) {
	return ask(ctx, b, "Create", func(d *Daemon) (string, error) { return d.create(&request.Process) })
}

func (d *Daemon) create(request *backend.Process) (string, error) {
	id := request.Ref.Key
	if d.kind == Docker {
		id = state.NewKey()
	}
	switch {
	case d.containers[id] != nil:
		return "", errclass.Exists.Errorf("container %s exists", id)
	case d.images[request.Image.ID] == nil:
		return "", errclass.NotFound.Errorf("image %s is not on this node", request.Image.ID)
	}
	d.containers[id] = &container{
		Container: Container{ID: id, Labels: maps.Clone(request.Labels), Handler: request.Pod.Handler, Resources: request.Resources},
		ref:       request.Ref, args: request.Args, createdAt: time.Now(), sandboxed: request.Pod.Handler.Sandboxed,
		execs: map[string]*process{},
	}
	return id, nil
}

// Adopt implements backend.Adopter.
func (b *Backend) Adopt(ctx context.Context, ref backend.Ref) (string, error) {
	return askOf(ctx, b, "Adopt", ref, func(c *container) (string, error) {
		c.ref = ref
		return "", nil
	})
}

// find goes by the key while the ID is not known.
func (d *Daemon) find(ref backend.Ref) (*container, error) {
	for id, c := range d.containers {
		if id == ref.ID || ref.ID == "" && c.ref.Key == ref.Key {
			return c, nil
		}
	}
	return nil, errclass.NotFound.Errorf("no such container: %s", ref.ID)
}

// askOf is ask for a request about one container.
func askOf[T any](ctx context.Context, b *Backend, call string, ref backend.Ref, answer func(*container) (T, error)) (T, error) {
	return ask(ctx, b, call, func(d *Daemon) (none T, _ error) {
		c, err := d.find(ref)
		if err != nil {
			return none, err
		}
		return answer(c)
	})
}

// tellOf is tell for a request about one container.
func tellOf(ctx context.Context, b *Backend, call string, ref backend.Ref, act func(*container)) error {
	_, err := askOf(ctx, b, call, ref, func(c *container) (struct{}, error) {
		act(c)
		return struct{}{}, nil
	})
	return err
}

// Update implements backend.Containers.
func (b *Backend) Update(ctx context.Context, ref backend.Ref, resources *runtimeapi.LinuxContainerResources) error {
	return tellOf(ctx, b, "Update", ref, func(c *container) { c.Resources = resources })
}

// Remove implements backend.Containers.
func (b *Backend) Remove(ctx context.Context, ref backend.Ref) error {
	return errclass.NotFound.Ignore(tellOf(ctx, b, "Remove", ref, func(c *container) { b.daemon.remove(c.ID) }))
}

func (d *Daemon) remove(id string) {
	if c := d.containers[id]; c != nil {
		c.abortStart()
		d.exit(c, backend.KilledCode)
		delete(d.containers, id)
		d.publish(id)
	}
}

// ReleasePod implements backend.Containers. The fake's containers share nothing.
func (*Backend) ReleasePod(context.Context, string) {}

// Spool implements backend.Containers.
func (*Backend) Spool(ref backend.Ref) crilog.Source { return spoolOf(ref) }

func spoolOf(ref backend.Ref) crilog.Source {
	return crilog.Source{Stdout: filepath.Join(ref.Dir, "stdout"), Stderr: filepath.Join(ref.Dir, "stderr")}
}

// Cgroup implements backend.Containers. No such cgroup exists.
func (b *Backend) Cgroup(ctx context.Context, ref backend.Ref) (backend.Cgroup, error) {
	return askOf(ctx, b, "Cgroup", ref, func(c *container) (backend.Cgroup, error) {
		return backend.Cgroup{Path: path.Join("/fake", c.ID)}, nil
	})
}

// Describe implements backend.Containers.
func (b *Backend) Describe(ctx context.Context, ref backend.Ref) ([]byte, error) {
	return askOf(ctx, b, "Describe", ref, func(c *container) ([]byte, error) { return json.Marshal(c.Container) })
}
