package runtime

import (
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"sync/atomic"
	"time"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// The exit codes that a shell gives.
const (
	cannotRunCode = 126
	notFoundCode  = 127
)

// These match what runc, crun, runsc and Kata say.
var (
	programNotFound  = regexp.MustCompile(`(?is)(exec: "|executable|failed to load|the file).*(not found|no such file|not a directory)`)
	containerStopped = regexp.MustCompile(`(?i)in a (stopped|paused) |container that has stopped|is not running`)
)

// exec runs a command in a container. One that cannot be run exits as it would in a shell, because
// kubelet ignores a probe that ends in an error (pkg/kubelet/prober/worker.go).
func (s *Service) exec(ctx context.Context, c *container, command []string, streams backend.Streams) (int, error) {
	code, err := s.execInTime(ctx, c, command, streams)
	refusal, refused := errors.AsType[backend.ExecRefused](err)
	if !refused {
		return code, err
	}
	if containerStopped.MatchString(refusal.Reason) {
		return 0, errclass.WrongState.Wrap(err)
	}
	to := streams.Stderr
	if streams.TTY || to == nil {
		to = streams.Stdout
	}
	if to != nil {
		_, _ = fmt.Fprintln(to, refusal.Reason)
	}
	if programNotFound.MatchString(refusal.Reason) {
		return notFoundCode, nil
	}
	return cannotRunCode, nil
}

// When its context ends, the backend kills a command. These bound the wait for that, which a frozen daemon
// or shim could make endless. The kill goes on without the caller.
const (
	cancelPatience = 500 * time.Millisecond
	// deadlinePatience is longer, because a command that exited in time is no timeout, though its exit
	// code can come late. After an exit Docker waits 2 s for background children to close the streams,
	// and may spend as long on an earlier exec first (ProcessEvent in moby's daemon/monitor.go).
	deadlinePatience = 5 * time.Second
)

// execInTime returns soon after ctx ends, whatever the daemon does.
func (s *Service) execInTime(ctx context.Context, c *container, command []string, streams backend.Streams) (int, error) {
	type result struct {
		code int
		err  error
	}
	var returned atomic.Bool
	defer returned.Store(true)
	streams.Stdout, streams.Stderr = until(&returned, streams.Stdout), until(&returned, streams.Stderr)
	done := make(chan result, 1)
	go func() {
		code, err := s.execMarked(ctx, c, command, streams)
		done <- result{code, err}
	}()
	select {
	case r := <-done:
		return r.code, r.err
	case <-ctx.Done():
	}
	patience := cancelPatience
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		patience = deadlinePatience
	}
	select {
	case r := <-done:
		return r.code, r.err
	case <-time.After(patience):
		return 0, ctx.Err()
	}
}

// A cutOffWriter keeps a backend that is still killing a command from writing to the streams of a call that has returned.
type cutOffWriter struct {
	cutOff *atomic.Bool
	to     io.Writer
}

func until(cutOff *atomic.Bool, to io.Writer) io.Writer {
	if to == nil {
		return nil
	}
	return cutOffWriter{cutOff, to}
}

func (w cutOffWriter) Write(data []byte) (int, error) {
	if w.cutOff.Load() {
		return 0, io.ErrClosedPipe
	}
	return w.to.Write(data)
}
