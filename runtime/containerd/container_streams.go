package containerd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/crilog"
	"github.com/criserver/criserver/internal/errclass"
)

const (
	// terminalBuffer is how much a terminal can print while we are down before it blocks.
	terminalBuffer = 1 << 20
	// attachLinger is how long an attach that leaves stdin open still shows output after its input has ended.
	attachLinger = time.Second
)

// Spool implements backend.Backend. The shim appends to these files whether or not we run.
func (b *Backend) Spool(ref backend.Ref) crilog.Source {
	c := b.track(ref)
	return crilog.Source{Stdout: c.path(stdoutSpool), Stderr: c.path(stderrSpool)}
}

func (c *container) makeStreams(stdin, terminal bool) error {
	for _, spool := range []string{stdoutSpool, stderrSpool} {
		if err := os.WriteFile(c.path(spool), nil, 0o600); err != nil {
			return fmt.Errorf("make the container's output spool: %w", err)
		}
	}
	for name, wanted := range map[string]bool{stdinFIFO: stdin, terminalFIFO: terminal} {
		if wanted {
			if err := makeFIFO(c.path(name)); err != nil && !errors.Is(err, fs.ErrExist) {
				return err
			}
		}
	}
	return nil
}

// A terminalCopy moves a terminal's output, which the shim writes only to a FIFO, into the spool.
type terminalCopy struct {
	fifo *os.File
	done chan struct{}
}

func (c *container) copyTerminal(life context.Context) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.terminal != nil {
		return nil
	}
	// As a writer too, we see no end of file before the shim has opened it.
	fifo, err := os.OpenFile(c.path(terminalFIFO), os.O_RDWR, 0)
	if err != nil {
		return fmt.Errorf("open the container's terminal: %w", err)
	}
	spool, err := os.OpenFile(c.path(stdoutSpool), os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return errors.Join(fmt.Errorf("open the container's output spool: %w", err), fifo.Close())
	}
	enlargePipe(fifo, terminalBuffer)
	terminal := &terminalCopy{fifo: fifo, done: make(chan struct{})}
	c.terminal = terminal
	go func() {
		defer close(terminal.done)
		defer spool.Close()
		defer fifo.Close()
		defer context.AfterFunc(life, terminal.finish)()
		buffer := make([]byte, 16<<10)
		for left := terminalBuffer; left > 0; {
			n, err := fifo.Read(buffer)
			if err != nil {
				if n = readNow(fifo, buffer); n == 0 {
					return
				}
				left -= n
			}
			// On a full disk, output is lost rather than the container stopped.
			_, _ = spool.Write(buffer[:n])
		}
	}()
	return nil
}

// finish copies what the FIFO holds, and stops.
func (t *terminalCopy) finish() {
	if t != nil {
		_ = t.fifo.SetReadDeadline(time.Now())
		<-t.done
	}
}

// closeFiles lets go of what was held for a running container.
func (c *container) closeFiles() {
	c.snapshot().terminal.finish()
	c.learn(func(k *knowledge) {
		k.oomAlarm.close()
		k.terminal, k.oomAlarm = nil, nil
	})
}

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
	stdin, err := openInput(session, c.path(stdinFIFO))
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
			daemon.closeInput(ctx, c.id, "")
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
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	// It fails only where the process or the daemon is gone, which the wait reports.
	_, _ = daemon.tasks.CloseIO(ctx, &tasksapi.CloseIORequest{ContainerID: id, ExecID: execID, Stdin: true})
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
func openInput(ctx context.Context, path string) (fifo *os.File, err error) {
	poll(ctx, 5*time.Second, func() bool {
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

func enlargePipe(fifo *os.File, size int) {
	if raw, err := fifo.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _, _ = unix.FcntlInt(fd, unix.F_SETPIPE_SZ, size) })
	}
}
