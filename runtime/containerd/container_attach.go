package containerd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// attachLinger is how long an attach that leaves stdin open still shows output after its input has ended.
const attachLinger = time.Second

// closedInputAfter is how long an attach looks for a reader of stdin before it takes that for closed.
const closedInputAfter = 5 * time.Second

// Attach implements backend.Backend. The shim holds stdin open itself, so a container's input
// outlasts an attach, and our restart.
func (b *Backend) Attach(ctx context.Context, ref backend.Ref, streams backend.Streams, tap backend.Tap) error {
	daemon, c, p, err := b.open(ctx, ref)
	if err != nil {
		return err
	}
	session, cancel := context.WithCancel(ctx)
	defer cancel()
	output := tap(session, streams.Stdout, streams.Stderr)
	if p.process.Terminal {
		go daemon.followSize(session, c.id, "", streams.Resize)
	}
	if streams.Stdin == nil || !p.stdin {
		return <-output
	}
	stdin, err := openInput(session, c.path(stdinFIFO), closedInputAfter)
	if err != nil {
		cancel()
		<-output
		return errclass.WrongState.Errorf("the container's stdin is closed: %w", err)
	}
	fed := make(chan struct{})
	go func() {
		defer close(fed)
		_, _ = io.Copy(stdin, streams.Stdin)
	}()
	// Closing a terminal's input would hang it up.
	closes := p.stdinOnce && !p.process.Terminal
	endInput := func() {
		_ = stdin.Close()
		if closes {
			go daemon.closeInput(ctx, c.id, "")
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
func (daemon *connection) closeInput(ctx context.Context, id, execID string) {
	// It fails only where the process or the daemon is gone, which the wait reports.
	_, _ = daemon.tasks.CloseIO(context.WithoutCancel(ctx), &tasksapi.CloseIORequest{ContainerID: id, ExecID: execID, Stdin: true})
}

func (daemon *connection) followSize(ctx context.Context, id, execID string, sizes <-chan backend.TerminalSize) {
	for {
		select {
		case <-ctx.Done():
			return
		case size, open := <-sizes:
			if !open {
				return
			}
			_, _ = daemon.tasks.ResizePty(ctx, &tasksapi.ResizePtyRequest{ContainerID: id, ExecID: execID, Width: uint32(size.Width), Height: uint32(size.Height)})
		}
	}
}

func makeFIFO(path string) error {
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return fmt.Errorf("make the FIFO %s: %w", path, err)
	}
	return nil
}

// openInput opens a FIFO once the shim, which does so in the background, is reading it. What is
// written before then could be lost.
func openInput(ctx context.Context, path string, limit time.Duration) (fifo *os.File, err error) {
	poll(ctx, limit, func() bool {
		fifo, err = os.OpenFile(path, os.O_WRONLY|unix.O_NONBLOCK, 0)
		return !errors.Is(err, unix.ENXIO)
	})
	return fifo, err
}

// readNow reads what a FIFO holds, whatever its deadline.
func readNow(fifo *os.File, buffer []byte) (n int) {
	if raw, err := fifo.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { n, _ = unix.Read(int(fd), buffer) })
	}
	return max(n, 0)
}
