package fake

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// StartTask implements backend.Tasks. Like the real daemons, it runs an ended container again.
func (b *Backend) StartTask(ctx context.Context, ref backend.Ref, created func(pid int)) (backend.State, error) {
	type outcome struct {
		state backend.State
		hung  chan struct{}
	}
	started, err := askOf(ctx, b, "StartTask", ref, func(c *container) (outcome, error) {
		switch {
		case c.main != nil:
		case !runnable(c.args):
			return outcome{}, errors.New(notFound(c.args))
		case c.hung != nil || b.daemon.hangStarts:
			if c.hung == nil {
				c.hung = make(chan struct{})
			}
			return outcome{hung: c.hung}, nil
		default:
			b.daemon.run(c)
			created(c.State.PID)
		}
		return outcome{state: c.State}, nil
	})
	if started.hung == nil {
		return started.state, err
	}
	select {
	case <-started.hung:
		return backend.State{}, errors.New("the OCI runtime was killed")
	case <-ctx.Done():
		return backend.State{}, ctx.Err()
	}
}

func (d *Daemon) run(c *container) {
	d.lastPID++
	c.Runs, c.Released = c.Runs+1, false
	c.State = backend.State{Phase: backend.Running, PID: d.lastPID, StartedAt: time.Now(), Sandboxed: c.sandboxed}
	main, spool := newProcess(c.args), spoolOf(c.ref)
	c.main = main
	go func() {
		code := main.run(appender(spool.Stdout), appender(spool.Stderr))
		d.mu.Lock()
		defer d.mu.Unlock()
		if c.main == main {
			d.exit(c, code)
		}
	}()
	d.publish(c.ID)
}

// appender is a spool file.
type appender string

func (path appender) Write(data []byte) (int, error) {
	file, err := os.OpenFile(string(path), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	return file.Write(data)
}

// exit reports whether the container was running.
func (d *Daemon) exit(c *container, code int32) bool {
	if c.main == nil {
		return false
	}
	c.main.kill()
	for _, exec := range c.execs {
		exec.kill()
	}
	c.ExitCode = code
	c.main, c.State = nil, backend.State{Phase: backend.Exited, StartedAt: c.State.StartedAt, FinishedAt: time.Now(), ExitCode: code}
	d.publish(c.ID)
	return true
}

// AbortStart implements backend.Tasks. It needs no daemon.
func (b *Backend) AbortStart(ctx context.Context, ref backend.Ref) {
	_ = b.intercept(ctx, "AbortStart", func() error {
		b.daemon.mu.Lock()
		defer b.daemon.mu.Unlock()
		if c, err := b.daemon.find(ref); err == nil {
			c.abortStart()
			b.daemon.exit(c, backend.KilledCode)
		}
		return nil
	})
}

func (c *container) abortStart() {
	if c.hung != nil {
		close(c.hung)
		c.hung = nil
	}
}

// Inspect implements backend.Tasks.
func (b *Backend) Inspect(ctx context.Context, ref backend.Ref) (backend.State, error) {
	return askOf(ctx, b, "Inspect", ref, func(c *container) (backend.State, error) { return c.State, nil })
}

// Signal implements backend.Tasks.
func (b *Backend) Signal(ctx context.Context, ref backend.Ref, signal syscall.Signal) error {
	return tellOf(ctx, b, "Signal", ref, func(c *container) { b.daemon.signal(c, signal) })
}

// signal treats the main process as the init of a PID namespace, which ignores what it has no handler for.
func (d *Daemon) signal(c *container, signal syscall.Signal) {
	if c.main == nil {
		return
	}
	c.Signals = append(c.Signals, signal)
	if signal == syscall.SIGKILL {
		d.exit(c, backend.KilledCode)
	} else if code, trapped := c.main.trap(signal); trapped {
		d.exit(c, code)
	}
}

// Release implements backend.Tasks.
func (b *Backend) Release(ctx context.Context, ref backend.Ref) error {
	return errclass.NotFound.Ignore(tellOf(ctx, b, "Release", ref, func(c *container) {
		if b.daemon.kind == Containerd {
			b.daemon.exit(c, backend.KilledCode)
		}
		if c.State.Phase != backend.Exited {
			return
		}
		if c.Released = true; b.daemon.kind == Containerd {
			c.State = backend.State{Phase: backend.Created, MayHaveRun: true}
		}
	}))
}
