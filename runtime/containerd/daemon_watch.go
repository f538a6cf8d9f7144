package containerd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strconv"

	eventtypes "github.com/containerd/containerd/api/events"
	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	eventsapi "github.com/containerd/containerd/api/services/events/v1"
	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/typeurl/v2"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// Watch implements backend.Daemon. containerd neither confirms a subscription nor replays events,
// so exits come from a wait on each task. Events add OOM kills and what other clients do.
func (b *Backend) Watch(ctx context.Context, changed func(id string)) (<-chan error, error) {
	daemon, err := b.daemon()
	if err != nil {
		return nil, err
	}
	var filters []string
	for _, topic := range []string{"/tasks/start", "/tasks/oom", "/tasks/delete", "/containers/delete"} {
		filters = append(filters, fmt.Sprintf("namespace==%q,topic==%q", b.options.Namespace, topic))
	}
	stream, err := daemon.events.Subscribe(ctx, &eventsapi.SubscribeRequest{Filters: filters})
	if err != nil {
		return nil, failure("subscribe to containerd's events", err)
	}
	b.changed.Store(&changed)
	go b.sweep(ctx, daemon)
	ended := make(chan error, 1)
	go func() {
		for {
			envelope, err := stream.Recv()
			if err != nil {
				ended <- errclass.Unavailable.Wrap(failure("follow containerd's events", err))
				return
			}
			b.notice(envelope.GetEvent())
		}
	}()
	return ended, nil
}

func (b *Backend) notice(encoded typeurl.Any) {
	decoded, err := typeurl.UnmarshalAny(encoded)
	if err != nil {
		return
	}
	switch event := decoded.(type) {
	case *eventtypes.TaskOOM:
		if c := b.known(event.GetContainerID()); c != nil {
			c.sawOOM.Store(true)
		}
	case *eventtypes.TaskStart:
		// Our own start is reported by its result.
		if c := b.known(event.GetContainerID()); c != nil && c.snapshot().launch == nil {
			b.hint(c.id)
		}
	case *eventtypes.TaskDelete:
		// This is the only word of an exit whose shim died.
		if c := b.known(event.GetContainerID()); c != nil && (event.GetID() == "" || event.GetID() == c.id) {
			if seen := c.snapshot(); seen.exit == nil && seen.launch != nil && seen.launch.PID == int(event.GetPid()) {
				c.ended(event.GetExitStatus(), event.GetExitedAt())
				b.hint(c.id)
			}
		}
	case *eventtypes.ContainerDelete:
		if c := b.known(event.GetID()); c != nil {
			b.hint(c.id)
		}
	}
}

func (b *Backend) hint(id string) {
	if changed := b.changed.Load(); changed != nil {
		(*changed)(id)
	}
}

// List implements backend.Daemon.
func (b *Backend) List(ctx context.Context) ([]backend.Listed, error) {
	daemon, err := b.daemon()
	if err != nil {
		return nil, err
	}
	listed, err := daemon.list(ctx, b.ownerFilter())
	// Other clients copy an image's labels to their containers, and an image may have been made from one of ours.
	listed = slices.DeleteFunc(listed, func(entry backend.Listed) bool { return entry.ID != entry.Labels[backend.LabelKey] })
	// A task that is slow to answer stays Running, which makes the core do nothing but inspect it.
	asking, cancel := context.WithTimeout(ctx, slowAnswer)
	defer cancel()
	_ = daemon.learnPhases(asking, listed, b.awaited)
	for _, entry := range listed {
		if entry.Phase != backend.Running {
			continue
		}
		// A container that is not known yet is followed from its first Inspect.
		if c := b.known(entry.ID); c != nil {
			b.await(c)
		}
	}
	return listed, cmp.Or(err, ctx.Err())
}

// awaited reports whether a container runs, and a wait will tell us when it no longer does.
func (b *Backend) awaited(id string) bool {
	c := b.known(id)
	return c != nil && c.wait.Load() != nil && c.snapshot().launch != nil
}

// Strangers implements backend.Daemon.
func (b *Backend) Strangers(ctx context.Context) ([]string, error) {
	daemon, err := b.daemon()
	if err != nil {
		return nil, err
	}
	notOurs := fmt.Sprintf(",labels.%q!=%q", backend.LabelOwner, b.options.Owner)
	filters := []string{"labels." + strconv.Quote(labelKind) + notOurs, "labels." + strconv.Quote(backend.LabelOwner) + notOurs}
	var names []string
	for namespace := range map[string]bool{kubernetesNamespace: true, b.options.Namespace: true} {
		ctx := namespaces.WithNamespace(ctx, namespace)
		listed, err := daemon.list(ctx, filters...)
		if err == nil {
			err = daemon.learnPhases(ctx, listed, b.awaited)
		}
		if err != nil {
			return nil, err
		}
		for _, entry := range listed {
			if entry.Phase == backend.Running {
				names = append(names, strangerName(namespace, entry))
			}
		}
	}
	slices.Sort(names)
	return names, nil
}

// strangerName uses the names that kubelet gave, where it did.
func strangerName(namespace string, stranger backend.Listed) string {
	labels := stranger.Labels
	if labels[backend.LabelPodName] == "" {
		return namespace + "/" + stranger.ID
	}
	return path.Join(labels[backend.LabelPodNamespace], labels[backend.LabelPodName], labels[backend.LabelContainerName])
}

func (b *Backend) ownerFilter() string {
	return fmt.Sprintf("labels.%q==%q", backend.LabelOwner, b.options.Owner)
}

// list returns the containers that match any filter. Their specs would not fit in one message.
func (daemon *connection) list(ctx context.Context, filters ...string) ([]backend.Listed, error) {
	stream, err := daemon.records.ListStream(ctx, &containersapi.ListContainersRequest{Filters: filters})
	if err != nil {
		return nil, failure("list containers", err)
	}
	var listed []backend.Listed
	for {
		message, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return nil, failure("list containers", err)
		}
		record := message.GetContainer()
		listed = append(listed, backend.Listed{ID: record.GetID(), Labels: record.GetLabels(), CreatedAt: record.GetCreatedAt().AsTime()})
	}
	return listed, nil
}

// learnPhases asks for each task by itself. containerd's own list asks the shims of all clients in turn,
// waits 2 s for each task of a slow one, and then leaves that task out (addTasks in
// plugins/services/tasks/local.go). A task whose state is not learned is taken to be running.
func (daemon *connection) learnPhases(ctx context.Context, listed []backend.Listed, awaited func(id string) bool) error {
	var asked errgroup.Group
	for i := range listed {
		entry := &listed[i]
		if entry.Phase = backend.Running; awaited(entry.ID) {
			continue
		}
		asked.Go(func() error {
			reply, err := daemon.tasks.Get(ctx, &tasksapi.GetRequest{ContainerID: entry.ID})
			switch status := reply.GetProcess().GetStatus(); {
			case absent(err), status == task.Status_CREATED:
				entry.Phase = backend.Created
			case status == task.Status_STOPPED:
				entry.Phase = backend.Exited
			case daemonCode(err) == codes.Unavailable:
				return failure("ask for a task", err)
			}
			return ctx.Err()
		})
	}
	return asked.Wait()
}
