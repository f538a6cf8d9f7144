package docker

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/docker/docker/api/types"
	"github.com/docker/docker/api/types/container"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/poll"
)

// execution is one exec in a container.
type execution struct {
	d           *daemon
	id          string
	containerID string
}

// Exec implements backend.Commands. A command that has exited by the
// deadline is no timeout, even if Docker says so only afterwards.
func (b *Backend) Exec(ctx context.Context, ref backend.Ref, command []string, streams backend.Streams, created func(execID string)) (int, error) {
	d, err := b.daemon()
	if err != nil {
		return 0, err
	}
	reply, err := ask(d, "exec_create", func() (container.ExecCreateResponse, error) {
		return d.api.ContainerExecCreate(ctx, ref.ID, container.ExecOptions{
			Cmd:          command,
			Tty:          streams.TTY,
			AttachStdin:  streams.Stdin != nil,
			AttachStdout: true, // Docker tells of the exit by ending the output
			AttachStderr: streams.Stderr != nil,
			DetachKeys:   detachKeys,
		})
	})
	if err != nil {
		return 0, err
	}
	created(reply.ID)
	e := execution{d: d, id: reply.ID, containerID: ref.ID}
	conn, err := askOrUndo(ctx, d, "exec_start",
		func(ctx context.Context) (types.HijackedResponse, error) {
			return d.api.ContainerExecAttach(ctx, e.id, container.ExecAttachOptions{Tty: streams.TTY})
		},
		func(late types.HijackedResponse) {
			defer late.Close()
			e.kill(ctx)
		})
	if err != nil {
		return 0, err
	}

	head := &headWriter{Writer: orDiscard(streams.Stdout), neverStarted: func() bool {
		state, err := e.inspectUntil(ctx, hasStarted)
		return err == nil && state.Pid == 0
	}}
	streams.Stdout = head
	s := &session{
		conn: conn, streams: streams, containerID: ref.ID, raw: streams.TTY,
		// On a terminal, Docker answers the end of stdin by closing the output
		// (CopyStreams in moby's daemon/internal/stream/attach.go).
		keepStdin: streams.TTY,
		pid:       e.runningPID,
		resize: func(ctx context.Context, size container.ResizeOptions) error {
			return tell(d, "exec_resize", func() error { return d.api.ContainerExecResize(ctx, e.id, size) })
		},
	}
	s.start(ctx)
	defer s.close()
	result, err := e.await(ctx, s)
	if err != nil {
		return 0, err
	}
	if result.Pid == 0 {
		// Docker writes its reason in place of the output.
		reason := strings.TrimSpace(string(head.first))
		if strings.HasPrefix(reason, backend.RuntimeExecFailed) {
			return 0, backend.ExecRefused{Reason: reason}
		}
		return 0, fmt.Errorf("the command did not start: %s", reason)
	}
	return result.ExitCode, nil
}

// await returns once the command has ended and its output is delivered. Otherwise it kills the command.
func (e execution) await(ctx context.Context, s *session) (container.ExecInspect, error) {
	watching, stopWatching := context.WithCancel(ctx)
	defer stopWatching()
	go e.endIfForgotten(watching, s)
	var err error
	select {
	case <-s.copied:
		if err = s.copyErr; err == nil {
			var result container.ExecInspect
			if result, err = e.inspectUntil(ctx, hasEnded); err == nil {
				return result, nil
			} else if errors.Is(err, errclass.NotFound) {
				return result, errclass.WrongState.Errorf("Docker has lost the command's exit code, as it does if the container exits first")
			}
		}
	case <-ctx.Done():
		err = ctx.Err()
	}

	if exited := e.kill(ctx); exited != nil && errors.Is(err, context.DeadlineExceeded) {
		<-s.copied
		return *exited, s.copyErr
	}
	return container.ExecInspect{}, err
}

// forgottenEvery is how often Docker is asked about a command that has not ended.
const forgottenEvery = 3 * time.Second

// endIfForgotten ends an output that Docker never would. If Docker hears of a container's exit before that of its
// command, it forgets the command and leaves its streams open (Cleanup in moby's daemon/start.go). An older
// shim reports them in that order wherever the PID namespace is shared.
func (e execution) endIfForgotten(ctx context.Context, s *session) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(forgottenEvery):
		}
		if _, err := e.inspect(ctx); errors.Is(err, errclass.NotFound) {
			s.endAfterRest()
			return
		}
	}
}

func (e execution) runningPID(ctx context.Context) (int, error) {
	state, err := e.inspectUntil(ctx, func(state container.ExecInspect) bool { return state.Pid != 0 || !state.Running })
	if !state.Running {
		return 0, err
	}
	return state.Pid, err
}

// hasStarted also holds once a start has failed.
func hasStarted(state container.ExecInspect) bool { return state.Pid != 0 || state.ExitCode != 0 }

func hasEnded(state container.ExecInspect) bool { return !state.Running }

func (e execution) inspect(ctx context.Context) (container.ExecInspect, error) {
	return ask(e.d, "exec_inspect", func() (container.ExecInspect, error) { return e.d.api.ContainerExecInspect(ctx, e.id) })
}

// inspectUntil nearly always asks once. It asks again only in the moments when Docker's record lags.
func (e execution) inspectUntil(ctx context.Context, ready func(container.ExecInspect) bool) (state container.ExecInspect, err error) {
	gaveUp := poll.Pace{First: time.Millisecond, Longest: 250 * time.Millisecond}.Until(ctx, func() bool {
		state, err = e.inspect(ctx)
		return err != nil || ready(state)
	})
	if gaveUp != nil {
		return state, ctx.Err()
	}
	return state, err
}

// headWriter keeps the start of a command's stdout. It holds back the reason that Docker writes there
// for a command that did not start (postContainerExecStart in moby's daemon/server/router/container/exec.go).
type headWriter struct {
	io.Writer
	neverStarted func() bool
	first        []byte
	holding      bool
}

func (w *headWriter) Write(p []byte) (int, error) {
	const keep = 8 << 10
	if len(w.first) == 0 {
		w.holding = bytes.HasPrefix(p, []byte(backend.RuntimeExecFailed)) && w.neverStarted()
	}
	w.first = append(w.first, p[:min(len(p), keep-len(w.first))]...)
	if w.holding {
		return len(p), nil
	}
	return w.Writer.Write(p)
}
