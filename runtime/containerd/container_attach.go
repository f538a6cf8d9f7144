package containerd

import (
	"context"
	"io"
	"time"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// attachLinger is how long an attach that leaves stdin open still shows output after its input has ended.
const attachLinger = time.Second

// closedInputAfter is how long an attach looks for a reader of stdin before it takes that for closed.
const closedInputAfter = 5 * time.Second

// Attach implements backend.Commands. runc's shim holds stdin open itself, so a container's input
// outlasts an attach, and our restart. For other shims there is a heldInput.
func (b *Backend) Attach(ctx context.Context, ref backend.Ref, streams backend.Streams, tap backend.Tap) error {
	c, s, err := b.open(ctx, ref)
	if err != nil {
		return err
	}
	session, cancel := context.WithCancel(ctx)
	defer cancel()
	output := tap(session, streams.Stdout, streams.Stderr)
	if s.process.Terminal {
		go b.followSize(session, c.id, "", streams)
	}
	if streams.Stdin == nil || !s.stdin {
		return <-output
	}
	stdin, err := openInput(session, c.path(stdinFIFO), closedInputAfter)
	if err != nil {
		cancel()
		<-output
		return errclass.WrongState.Errorf("the container's stdin is closed: %w", err)
	}
	if held := c.input.Load(); held != nil {
		defer context.AfterFunc(held.open, func() { _ = stdin.Close() })()
	}
	fed := make(chan struct{})
	go func() {
		defer close(fed)
		_, _ = io.Copy(stdin, streams.Stdin)
	}()
	// Closing a terminal's input would hang it up.
	closes := s.stdinOnce && !s.process.Terminal
	endInput := func() {
		_ = stdin.Close()
		if closes {
			c.releaseInput()
			go b.closeInput(ctx, c.id, "")
		}
	}
	select {
	case err := <-output:
		endInput()
		return err
	case <-fed:
		endInput()
	}
	if closes {
		return <-output
	}
	select {
	case err := <-output:
		return err
	case <-time.After(attachLinger):
		cancel()
		<-output
		return nil
	}
}

// closeInput makes the shim let go of a process's stdin, which then ends.
func (b *Backend) closeInput(ctx context.Context, id, execID string) {
	// It fails only where the process or the daemon is gone, which the wait reports.
	_, _ = b.api.Tasks.CloseIO(context.WithoutCancel(ctx), &tasksapi.CloseIORequest{ContainerID: id, ExecID: execID, Stdin: true})
}

func (b *Backend) followSize(ctx context.Context, id, execID string, streams backend.Streams) {
	streams.FollowResizes(ctx, func(size backend.TerminalSize) {
		_, _ = b.api.Tasks.ResizePty(ctx, &tasksapi.ResizePtyRequest{ContainerID: id, ExecID: execID, Width: uint32(size.Width), Height: uint32(size.Height)})
	})
}
