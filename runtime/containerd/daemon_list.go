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

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// List implements backend.Daemon.
func (b *Backend) List(ctx context.Context) ([]backend.Listed, error) {
	listed, err := b.list(ctx, b.ownerFilter())
	// Other clients copy an image's labels to their containers, and an image may have been made from one of ours.
	listed = slices.DeleteFunc(listed, func(entry backend.Listed) bool { return entry.ID != entry.Labels[backend.LabelKey] })
	// A task that is slow to answer stays Running, which makes the core do nothing but inspect it.
	asking, cancel := context.WithTimeout(ctx, containerdapi.SlowAnswer)
	defer cancel()
	_ = b.fillPhases(asking, listed)
	for _, entry := range listed {
		if entry.Phase != backend.Running {
			continue
		}
		// A container that is not known yet is followed from its first Inspect.
		if c := b.tracked(entry.ID); c != nil {
			b.startExitWait(c)
		}
	}
	return listed, cmp.Or(err, ctx.Err())
}

// hasExitWait reports whether a container runs, and a wait will tell us when it no longer does.
func (b *Backend) hasExitWait(id string) bool {
	c := b.tracked(id)
	return c != nil && c.wait.Load() != nil && c.cached().task != nil
}

// Strangers implements backend.Daemon.
func (b *Backend) Strangers(ctx context.Context) ([]string, error) {
	notOurs := fmt.Sprintf(",labels.%q!=%q", backend.LabelOwner, b.options.Owner)
	filters := []string{"labels." + strconv.Quote(labelKind) + notOurs, "labels." + strconv.Quote(backend.LabelOwner) + notOurs}
	var names []string
	for namespace := range map[string]bool{kubernetesNamespace: true, b.options.Namespace: true} {
		ctx := namespaces.WithNamespace(ctx, namespace)
		listed, err := b.list(ctx, filters...)
		if err == nil {
			err = b.fillPhases(ctx, listed)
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

// list returns the containers that match any filter. It streams them, because all their specs would not fit in one message.
func (b *Backend) list(ctx context.Context, filters ...string) ([]backend.Listed, error) {
	stream, err := b.api.Records.ListStream(ctx, &containersapi.ListContainersRequest{Filters: filters})
	if err != nil {
		return nil, containerdapi.Failure("list containers", err)
	}
	var listed []backend.Listed
	for {
		message, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return nil, containerdapi.Failure("list containers", err)
		}
		record := message.GetContainer()
		listed = append(listed, backend.Listed{ID: record.GetID(), Labels: record.GetLabels(), CreatedAt: record.GetCreatedAt().AsTime()})
	}
	return listed, nil
}

// fillPhases asks for each task by itself. containerd's own list asks the shims of all clients in turn,
// waits 2 s for each task of a slow one, and then leaves that task out (addTasks in
// plugins/services/tasks/local.go). A task whose state is not learned is taken to be running.
func (b *Backend) fillPhases(ctx context.Context, listed []backend.Listed) error {
	var asked errgroup.Group
	for i := range listed {
		entry := &listed[i]
		if entry.Phase = backend.Running; b.hasExitWait(entry.ID) {
			continue
		}
		asked.Go(func() error {
			reply, err := b.api.Tasks.Get(ctx, &tasksapi.GetRequest{ContainerID: entry.ID})
			switch status := reply.GetProcess().GetStatus(); {
			case containerdapi.IsNotFound(err), status == task.Status_CREATED:
				entry.Phase = backend.Created
			case status == task.Status_STOPPED:
				entry.Phase = backend.Exited
			case containerdapi.Code(err) == codes.Unavailable:
				return containerdapi.Failure("ask for a task", err)
			}
			return ctx.Err()
		})
	}
	return asked.Wait()
}
