package docker

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"syscall"
	"time"

	"github.com/containerd/containerd/api/types/task"
	"github.com/docker/docker/api/types"
	"github.com/docker/docker/api/types/container"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host"
)

// killLimit keeps the kills of a frozen container's probes from piling up. The core ends such a command later.
const killLimit = time.Minute

// execution is one exec in a container.
type execution struct {
	d           *daemon
	id          string
	containerID string
}

// Exec runs a command in a container and returns its exit code. A command that has exited by the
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
		// On a terminal, Docker would answer the end of stdin by dropping the output.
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
	var err error
	select {
	case <-s.copied:
		if err = s.copyErr; err == nil {
			var result container.ExecInspect
			if result, err = e.inspectUntil(ctx, hasEnded); err == nil {
				return result, nil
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

// kill kills the command and its children, for which Docker has no request. If the command had
// exited by itself, it returns how.
func (e execution) kill(ctx context.Context) *container.ExecInspect {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), killLimit)
	defer cancel()
	// Docker answers our start request before it starts the process.
	state, err := e.inspectUntil(ctx, hasStarted)
	if err == nil && state.Running && errors.Is(syscall.Kill(state.Pid, 0), syscall.ESRCH) {
		// Docker handles a container's exits one at a time, and has not come to this one.
		state, err = e.inspectUntil(ctx, hasEnded)
	}
	if err == nil && !state.Running {
		return &state
	}
	if err == nil {
		err = host.KillTree(state.Pid, e.containerID)
	}
	if errclass.NotFound.Ignore(err) != nil {
		logrus.WithError(err).WithField("container", e.containerID).Warn("An abandoned exec may still be running")
	}
	return nil
}

// EndExec kills a command that no caller waits for. A dockerd that has restarted has forgotten it, but its containerd has not.
func (b *Backend) EndExec(ctx context.Context, ref backend.Ref, execID string) error {
	d, err := b.daemon()
	if err != nil {
		return err
	}
	pid, err := execution{d: d, id: execID, containerID: ref.ID}.runningPID(ctx)
	if errors.Is(err, errclass.NotFound) && d.underlay != nil {
		pid, err = d.underlay.execPID(ctx, ref.ID, execID)
	}
	if err != nil || pid == 0 {
		return err
	}
	return host.KillTree(pid, ref.ID)
}

// execPID returns 0 for a command that is not running.
func (u *underlay) execPID(ctx context.Context, id, execID string) (int, error) {
	switch process, err := u.process(ctx, id, execID); {
	case err != nil:
		return 0, unlessAbsent(err)
	case process.GetStatus() == task.Status_UNKNOWN:
		return 0, errors.New("the container's shim does not answer")
	case process.GetStatus() == task.Status_STOPPED:
		return 0, nil
	default:
		return int(process.GetPid()), nil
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

// inspectUntil nearly always asks once. It asks again only in the moments when Docker's record lags.
func (e execution) inspectUntil(ctx context.Context, ready func(container.ExecInspect) bool) (container.ExecInspect, error) {
	for pause := time.Millisecond; ; pause = min(2*pause, 250*time.Millisecond) {
		state, err := ask(e.d, "exec_inspect", func() (container.ExecInspect, error) { return e.d.api.ContainerExecInspect(ctx, e.id) })
		if err != nil || ready(state) {
			return state, err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return state, ctx.Err()
		}
	}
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
