package containerd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/crilog"
)

// pipeBuffer is how much of the output that we copy ourselves can wait in its pipe while we are down.
const pipeBuffer = 1 << 20

// Spool implements backend.Containers. runc's shim appends to these files whether or not we run.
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

// copyStreams spools the output that a shim writes only to FIFOs: a terminal's, and a sandbox's. A FIFO is
// opened for writing too, so that our read sees no end of file before the shim has opened it.
func (c *container) copyStreams(life context.Context, started *taskInfo) error {
	switch {
	case started.Terminal:
		return c.copyToSpool(life, c.path(terminalFIFO), os.O_RDWR, stdoutSpool)
	case started.Sandboxed:
		return c.copyOutput(life)
	}
	return nil
}

// resumeUnsavedStreams does what track could not, for a task that started while the disk was too full for taskFile.
func (c *container) resumeUnsavedStreams(life context.Context, s *settings) {
	if cached := c.cached(); cached.task != nil || cached.drained || s.pause {
		return
	}
	_ = c.copyStreams(life, &taskInfo{Terminal: s.process.Terminal, Sandboxed: s.sandboxed}) // The next Inspect tries again.
	if s.sandboxed && c.input.Load() == nil {
		c.holdInput(life, 0)
	}
}

// A spoolCopy moves output from a pipe into a spool file.
type spoolCopy struct {
	pipe *os.File
	done chan struct{}
}

// copyToSpool starts a copy, unless that spool has had one.
func (c *container) copyToSpool(life context.Context, pipePath string, flags int, spoolName string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.copies[spoolName] != nil {
		return nil
	}
	pipe, err := os.OpenFile(pipePath, flags, 0)
	if err != nil {
		return fmt.Errorf("open the container's output: %w", err)
	}
	spool, err := os.OpenFile(c.path(spoolName), os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return errors.Join(fmt.Errorf("open the container's output spool: %w", err), pipe.Close())
	}
	if raw, err := pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _, _ = unix.FcntlInt(fd, unix.F_SETPIPE_SZ, pipeBuffer) })
	}
	started := &spoolCopy{pipe: pipe, done: make(chan struct{})}
	if c.copies == nil {
		c.copies = map[string]*spoolCopy{}
	}
	c.copies[spoolName] = started
	go started.run(life, spool)
	return nil
}

func (s *spoolCopy) run(life context.Context, spool *os.File) {
	defer close(s.done)
	defer spool.Close()
	defer s.pipe.Close()
	defer context.AfterFunc(life, s.finish)()
	buffer := make([]byte, 16<<10)
	for left := pipeBuffer; left > 0; {
		n, err := s.pipe.Read(buffer)
		if err != nil {
			if n = readNow(s.pipe, buffer); n == 0 {
				return
			}
			left -= n
		}
		// On a full disk, output is lost rather than the container stopped.
		_, _ = spool.Write(buffer[:n])
	}
}

// finish copies what the pipe holds, and stops.
func (s *spoolCopy) finish() {
	_ = s.pipe.SetReadDeadline(time.Now())
	<-s.done
}

// closeFiles lets go of what was held for a running container.
func (c *container) closeFiles() {
	c.releaseInput()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, running := range c.copies {
		running.finish()
	}
	c.copies = nil
}
