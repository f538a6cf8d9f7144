package containerd

import (
	"context"

	eventtypes "github.com/containerd/containerd/api/events"

	"github.com/criserver/criserver/internal/errclass"
)

// Watch implements backend.Daemon. containerd neither confirms a subscription nor replays events,
// so exits come from a wait on each task. Events add OOM kills and what other clients do.
func (b *Backend) Watch(ctx context.Context, changed func(id string)) (<-chan error, error) {
	events, err := b.api.SubscribeTo(ctx, []string{"/tasks/start", "/tasks/oom", "/tasks/delete", "/containers/delete"})
	if err != nil {
		return nil, err
	}
	b.changed.Store(&changed)
	go b.sweep(ctx)
	ended := make(chan error, 1)
	go func() { ended <- errclass.Unavailable.Wrap(events.Each(b.handleEvent)) }()
	return ended, nil
}

func (b *Backend) handleEvent(event any) {
	switch event := event.(type) {
	case *eventtypes.TaskOOM:
		if c := b.tracked(event.GetContainerID()); c != nil {
			c.sawOOM.Store(true)
		}
	case *eventtypes.TaskStart:
		// Our own start is reported by its result.
		if c := b.tracked(event.GetContainerID()); c != nil && c.cached().task == nil {
			b.notify(c.id)
		}
	case *eventtypes.TaskDelete:
		// If the shim died, no wait returns, and this event is the only report of the exit.
		if c := b.tracked(event.GetContainerID()); c != nil && (event.GetID() == "" || event.GetID() == c.id) {
			if cached := c.cached(); cached.exit == nil && cached.task != nil && cached.task.PID == int(event.GetPid()) {
				c.recordExit(event.GetExitStatus(), event.GetExitedAt())
				b.notify(c.id)
			}
		}
	case *eventtypes.ContainerDelete:
		if c := b.tracked(event.GetID()); c != nil {
			b.notify(c.id)
		}
	}
}

// notify tells the core that a container may have changed.
func (b *Backend) notify(id string) {
	if changed := b.changed.Load(); changed != nil {
		(*changed)(id)
	}
}
