package fake

import (
	"context"
	"maps"
	"slices"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

var errDown = errclass.Unavailable.Errorf("the fake daemon is down")

// Intercept stands between a caller and the effect of its call, which do has. It may fail the call
// before or after that, delay it, or keep do for later. It must return do's error if it has none of its own.
type Intercept func(ctx context.Context, call string, do func() error) error

// Backend is one server's client of a Daemon.
type Backend struct {
	daemon    *Daemon
	intercept Intercept
	// handlers are guarded by the daemon's lock.
	handlers backend.Handlers
}

var (
	_ backend.Backend    = (*Backend)(nil)
	_ backend.ImageStore = (*Backend)(nil)
)

// NewBackend returns a client whose calls pass through intercept, which may be nil.
func (d *Daemon) NewBackend(intercept Intercept) *Backend {
	if intercept == nil {
		intercept = func(_ context.Context, _ string, do func() error) error { return do() }
	}
	return &Backend{daemon: d, intercept: intercept}
}

// ask makes one request. The daemon answers it with its lock held, once it is up and not frozen.
func ask[T any](ctx context.Context, b *Backend, call string, answer func(*Daemon) (T, error)) (T, error) {
	var none T
	if err := b.daemon.awaitThaw(ctx); err != nil {
		return none, err
	}
	result := new(T)
	err := b.intercept(ctx, call, func() (err error) {
		b.daemon.mu.Lock()
		defer b.daemon.mu.Unlock()
		if b.daemon.down {
			return errDown
		}
		*result, err = answer(b.daemon)
		return err
	})
	if err != nil {
		return none, err
	}
	return *result, nil
}

// tell is ask for a request without an answer.
func tell(ctx context.Context, b *Backend, call string, act func(*Daemon) error) error {
	_, err := ask(ctx, b, call, func(d *Daemon) (struct{}, error) { return struct{}{}, act(d) })
	return err
}

func (d *Daemon) awaitThaw(ctx context.Context) error {
	d.mu.Lock()
	thawed := d.thawed
	d.mu.Unlock()
	if thawed != nil {
		select {
		case <-thawed:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// Traits implements backend.Daemon.
func (b *Backend) Traits() backend.Traits {
	return backend.Traits{Name: string(b.daemon.kind), JoinsByPath: b.daemon.kind == Containerd, DataDir: "/"}
}

// Connect implements backend.Daemon.
func (b *Backend) Connect(ctx context.Context) (*backend.Facts, error) {
	return ask(ctx, b, "Connect", func(d *Daemon) (*backend.Facts, error) {
		facts := &backend.Facts{
			Version: "1.0.0", APIVersion: "1", ImageDir: "/", LayerDir: "/", KeepsContainers: true, PluginOn: d.pluginOn,
			Handlers: b.describeHandlers(), Entries: b.handlers.Entries,
		}
		if d.kind == Docker {
			facts.CgroupDriver = backend.Cgroupfs
		}
		return facts, nil
	})
}

// Ping implements backend.Daemon.
func (b *Backend) Ping(ctx context.Context) error {
	return tell(ctx, b, "Ping", func(*Daemon) error { return nil })
}

type watcher struct {
	changed func(id string)
	end     func(error)
}

// Watch implements backend.Daemon.
func (b *Backend) Watch(ctx context.Context, changed func(id string)) (<-chan error, error) {
	return ask(ctx, b, "Watch", func(d *Daemon) (<-chan error, error) {
		ctx, end := context.WithCancelCause(ctx)
		w, ended := &watcher{changed, end}, make(chan error, 1)
		d.watchers[w] = struct{}{}
		context.AfterFunc(ctx, func() {
			d.mu.Lock()
			defer d.mu.Unlock()
			delete(d.watchers, w)
			ended <- context.Cause(ctx)
		})
		return ended, nil
	})
}

func (d *Daemon) publish(id string) {
	if d.down || d.mute {
		return
	}
	for w := range d.watchers {
		w.changed(id)
	}
}

// List implements backend.Daemon.
func (b *Backend) List(ctx context.Context) ([]backend.Listed, error) {
	return ask(ctx, b, "List", func(d *Daemon) (listed []backend.Listed, _ error) {
		for id, c := range d.containers {
			listed = append(listed, backend.Listed{ID: id, Phase: c.State.Phase, Labels: maps.Clone(c.Labels), CreatedAt: c.createdAt})
		}
		return listed, nil
	})
}

// Strangers implements backend.Daemon.
func (b *Backend) Strangers(ctx context.Context) ([]string, error) {
	return ask(ctx, b, "Strangers", func(d *Daemon) ([]string, error) { return slices.Clone(d.otherPods), nil })
}

// Close implements backend.Daemon.
func (*Backend) Close() error { return nil }
