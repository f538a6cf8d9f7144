package fake

import (
	"context"
	"crypto/rand"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// Exec implements backend.Commands.
func (b *Backend) Exec(ctx context.Context, ref backend.Ref, command []string, streams backend.Streams, created func(execID string)) (int, error) {
	execID, exited := rand.Text(), make(chan int32, 1)
	created(execID)
	_, err := askOf(ctx, b, "Exec", ref, func(c *container) (*process, error) {
		switch {
		case c.main == nil:
			return nil, errclass.WrongState.Errorf("container %s is not running", c.ID)
		case !runnable(command):
			return nil, backend.ExecRefused{Reason: backend.RuntimeExecFailed + ": " + notFound(command)}
		}
		exec := newProcess(command)
		c.execs[execID] = exec
		go func() {
			code := exec.run(streams.Stdout, streams.Stderr)
			b.daemon.mu.Lock()
			defer b.daemon.mu.Unlock()
			delete(c.execs, execID)
			exited <- code
		}()
		return exec, nil
	})
	if err != nil {
		return 0, err
	}
	select {
	case code := <-exited:
		return int(code), nil
	case <-ctx.Done():
	}
	if b.EndExec(context.WithoutCancel(ctx), ref, execID) == nil {
		<-exited
	}
	return 0, ctx.Err()
}

// EndExec implements backend.Commands.
func (b *Backend) EndExec(ctx context.Context, ref backend.Ref, execID string) error {
	return tellOf(ctx, b, "EndExec", ref, func(c *container) {
		if exec := c.execs[execID]; exec != nil {
			exec.kill()
		}
	})
}

// Attach implements backend.Commands. The fake's processes read no input.
func (b *Backend) Attach(ctx context.Context, ref backend.Ref, streams backend.Streams, tap backend.Tap) error {
	if err := tellOf(ctx, b, "Attach", ref, func(*container) {}); err != nil {
		return err
	}
	return <-tap(ctx, streams.Stdout, streams.Stderr)
}
