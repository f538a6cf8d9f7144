package docker

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/events"
	"github.com/docker/docker/api/types/filters"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/cridockerd"
	"github.com/criserver/criserver/internal/errclass"
)

// Watch reports the containers of pods that may have started, exited or gone. Adopted ones lack the owner
// label, and Docker's filters have no "or".
func (b *Backend) Watch(ctx context.Context, changed func(id string)) (<-chan error, error) {
	d, err := b.daemon()
	if err != nil {
		return nil, err
	}
	filter := filters.NewArgs(filters.Arg("label", labelType))
	filter.Add("type", string(events.ContainerEventType))
	for _, action := range []events.Action{events.ActionStart, events.ActionDie, events.ActionDestroy} {
		filter.Add("event", string(action))
	}
	// The daemon answers before it subscribes (getEvents in moby's daemon/server/router/system/system_routes.go),
	// so an event in between would be lost. Asking for a replay from now closes that gap.
	messages, failed := d.api.Events(ctx, events.ListOptions{Since: eventTime(time.Now()), Filters: filter})

	ended := make(chan error, 1)
	go func() {
		for {
			select {
			case message := <-messages:
				// The core learns of a start of our own from the result of StartTask.
				if message.Action != events.ActionStart || !b.containers.takeOwnStart(message.Actor.ID) {
					changed(message.Actor.ID)
				}
			case err := <-failed:
				ended <- errclass.Unavailable.Errorf("the daemon's event stream ended: %w", err)
				return
			}
		}
	}()
	return ended, nil
}

func eventTime(t time.Time) string { return fmt.Sprintf("%d.%09d", t.Unix(), t.Nanosecond()) }

// List implements backend.Daemon.
func (b *Backend) List(ctx context.Context) ([]backend.Listed, error) {
	named := filters.NewArgs(filters.Arg("name", "^"+cridockerd.NamePrefix), filters.Arg("name", "^/"+scratchPrefix))
	summaries, err := b.list(ctx, container.ListOptions{All: true, Filters: named})
	if err != nil {
		return nil, err
	}
	summaries = slices.DeleteFunc(summaries, func(summary container.Summary) bool {
		_, inUse := b.scratchInUse.Load(summary.Labels[backend.LabelKey])
		owner := summary.Labels[backend.LabelOwner]
		ofCRIDockerd := owner == "" && summary.Labels[labelType] != "" && summary.Labels[backend.LabelKey] == ""
		return inUse || owner != b.options.Owner && !ofCRIDockerd
	})
	listed := make([]backend.Listed, len(summaries))
	for i, summary := range summaries {
		listed[i] = backend.Listed{ID: summary.ID, Phase: backend.Exited, Labels: summary.Labels, CreatedAt: time.Unix(summary.Created, 0)}
		switch summary.State {
		case container.StateCreated:
			listed[i].Phase = backend.Created
		case container.StateRunning, container.StatePaused, container.StateRestarting:
			listed[i].Phase = backend.Running
			b.lookForMissedExit(ctx, summary.ID)
		}
	}
	return listed, nil
}

// Strangers names the running pod containers of cri-dockerd, or of another criserver.
func (b *Backend) Strangers(ctx context.Context) ([]string, error) {
	summaries, err := b.list(ctx, container.ListOptions{Filters: filters.NewArgs(filters.Arg("label", labelType))})
	if err != nil {
		return nil, err
	}
	var names []string
	for _, summary := range summaries {
		adopted := b.options.Adopted != nil && b.options.Adopted(summary.ID)
		if summary.Labels[backend.LabelOwner] != b.options.Owner && !adopted {
			names = append(names, strings.TrimPrefix(summary.Names[0], "/"))
		}
	}
	return names, nil
}

// list leaves out the containers that no CRI server has made.
func (b *Backend) list(ctx context.Context, options container.ListOptions) ([]container.Summary, error) {
	d, err := b.daemon()
	if err != nil {
		return nil, err
	}
	summaries, err := ask(d, "container_list", func() ([]container.Summary, error) { return d.api.ContainerList(ctx, options) })
	return slices.DeleteFunc(summaries, func(summary container.Summary) bool { return !hasPodName(&summary) }), err
}

// hasPodName reports whether a container is named as a CRI server names its own. Labels alone prove
// nothing: an image that was committed from a pod's container passes them on to anyone's containers.
func hasPodName(summary *container.Summary) bool {
	return slices.ContainsFunc(summary.Names, func(name string) bool {
		return strings.HasPrefix(name, cridockerd.NamePrefix) || strings.HasPrefix(name, "/"+scratchPrefix)
	})
}

func (b *Backend) ours() filters.Args {
	return filters.NewArgs(filters.Arg("label", backend.LabelOwner+"="+b.options.Owner))
}
