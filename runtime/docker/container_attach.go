package docker

import (
	"context"

	"github.com/docker/docker/api/types"
	"github.com/docker/docker/api/types/container"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// Attach joins the main process's streams through Docker's own attach.
func (b *Backend) Attach(ctx context.Context, ref backend.Ref, streams backend.Streams, _ backend.Tap) error {
	d, err := b.daemon()
	if err != nil {
		return err
	}
	conn, err := askOrUndo(ctx, d, "container_attach",
		func(ctx context.Context) (types.HijackedResponse, error) {
			return d.api.ContainerAttach(ctx, ref.ID, container.AttachOptions{
				Stream:     true,
				Stdin:      streams.Stdin != nil,
				Stdout:     true, // Docker ends the attach by ending its output
				Stderr:     streams.Stderr != nil,
				DetachKeys: detachKeys,
			})
		},
		func(late types.HijackedResponse) { late.Close() })
	if err != nil {
		return err
	}
	defer conn.Close()
	// Inspect after attaching, not before. Docker also attaches to a container that has ended, and then
	// waits for its next start (containerAttach in moby's daemon/attach.go).
	inspected, err := d.inspect(ctx, ref.ID)
	if err != nil {
		return err
	}
	if !inspected.State.Running {
		return errclass.WrongState.Errorf("container %s is not running", ref.ID)
	}
	if !inspected.Config.OpenStdin {
		streams.Stdin = nil
	}
	s := &session{
		conn: conn, streams: streams, containerID: ref.ID, raw: inspected.Config.Tty,
		pid: func(context.Context) (int, error) { return inspected.State.Pid, nil },
		resize: func(ctx context.Context, size container.ResizeOptions) error {
			return tell(d, "container_resize", func() error { return d.api.ContainerResize(ctx, ref.ID, size) })
		},
	}
	s.start(ctx)
	defer s.close()
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-s.copied:
	}
	if s.copyErr != nil {
		return s.copyErr
	}
	// A daemon that dies ends the stream in the same way as a container that exits.
	_, err = d.ping(ctx)
	return err
}
