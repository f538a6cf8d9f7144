package docker

import (
	"context"
	"errors"
	"os"
	"strconv"
	"syscall"

	"github.com/docker/docker/api/types/container"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// Signal implements backend.Tasks.
func (b *Backend) Signal(ctx context.Context, ref backend.Ref, signal syscall.Signal) error {
	d, err := b.daemon()
	if err != nil {
		return err
	}
	err = tell(d, "container_kill", func() error { return d.api.ContainerKill(ctx, ref.ID, strconv.Itoa(int(signal))) })
	if errors.Is(err, errclass.NotFound) || errclass.Mentions(err, "is not running") || killedButSlow(err) {
		return nil
	}
	return err
}

// killedButSlow recognises a SIGKILL whose exit Docker did not hear of within its own 12 s (Kill in moby's daemon/kill.go).
func killedButSlow(err error) bool { return errclass.Mentions(err, "did not receive an exit event") }

// Release implements backend.Tasks. Docker has already freed its own part. Ours are the staged mounts, and a
// cgroup that the core made for a start that then failed.
func (b *Backend) Release(ctx context.Context, ref backend.Ref) error {
	loadInfo(ref).onHost(ref.ID).RemoveCgroup()
	if _, err := os.Lstat(stageDir(ref)); errors.Is(err, os.ErrNotExist) {
		return nil
	}
	d, err := b.daemon()
	if err != nil {
		return err
	}
	inspected, err := d.inspect(ctx, ref.ID)
	if errclass.NotFound.Ignore(err) != nil {
		return err
	}
	if err == nil && translateState(inspected.State).Phase != backend.Exited {
		// It never ran, and needs its mounts if the start is tried again.
		return nil
	}
	return unstage(ref)
}

// Remove implements backend.Containers.
func (b *Backend) Remove(ctx context.Context, ref backend.Ref) error {
	d, err := b.daemon()
	if err != nil {
		return err
	}
	ids, err := b.daemonIDs(ctx, ref)
	if err != nil {
		return err
	}
	for _, id := range ids {
		cached := b.containers.peek(id)
		if err := d.killBeforeRemoval(ctx, cached, id); err != nil {
			return err
		}
		if err := d.remove(ctx, id); err != nil {
			return err
		}
		d.clearLeftovers(ctx, loadInfo(ref), id)
		if err := ctx.Err(); err != nil {
			return err
		}
		b.containers.forget(id)
		if cached != nil && cached.imageID.Load() != nil {
			b.finishRemoval(ctx, d, *cached.imageID.Load())
		}
	}
	return unstage(ref)
}

// daemonIDs finds by its key a container whose create has not told us the ID.
func (b *Backend) daemonIDs(ctx context.Context, ref backend.Ref) ([]string, error) {
	if ref.ID != "" {
		return []string{ref.ID}, nil
	}
	filter := b.ours()
	filter.Add("label", backend.LabelKey+"="+ref.Key)
	summaries, err := b.list(ctx, container.ListOptions{All: true, Filters: filter})
	ids := make([]string, len(summaries))
	for i, summary := range summaries {
		ids[i] = summary.ID
	}
	return ids, err
}

// remove also removes the anonymous volumes that the image's VOLUME lines made.
func (d *daemon) remove(ctx context.Context, id string) error {
	err := tell(d, "container_remove", func() error {
		options := container.RemoveOptions{Force: true, RemoveVolumes: true}
		err := d.api.ContainerRemove(ctx, id, options)
		for killedButSlow(err) {
			err = d.api.ContainerRemove(ctx, id, options)
		}
		// Docker refuses a second removal while one is under way (in moby's daemon/delete.go).
		if errclass.Mentions(err, "already in progress") {
			return d.wait(ctx, id, container.WaitConditionRemoved)
		}
		return err
	})
	return errclass.NotFound.Ignore(err)
}

func (d *daemon) wait(ctx context.Context, id string, condition container.WaitCondition) error {
	reached, failed := d.api.ContainerWait(ctx, id, condition)
	select {
	case result := <-reached:
		if result.Error != nil && condition == container.WaitConditionRemoved {
			return errors.New(result.Error.Message)
		}
		return nil
	case err := <-failed:
		return err
	}
}

// discard removes a container that nobody waits for. If it fails, the core finds it by its labels.
func (d *daemon) discard(ctx context.Context, id string) {
	if err := d.remove(context.WithoutCancel(ctx), id); err != nil {
		logrus.WithError(err).WithField("container", id).Warn("An unused container was not removed")
	}
}
