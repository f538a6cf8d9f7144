package containerd

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/typeurl/v2"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/status"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/containerdapi"
	"github.com/criserver/criserver/internal/spec/ocispec"
)

// An execution is one command in a container.
type execution struct {
	backend         *Backend
	sandboxed       bool
	containerID, id string
	streams         backend.Streams
	request         *tasksapi.ExecProcessRequest
	fifos           []string
	outputs         []*outputPump
	// ended gets the result of the wait, which is sent without waiting for the answer to the start.
	ended chan execResult
}

type execResult struct {
	code int
	err  error
}

// Exec implements backend.Commands. A command that has exited by the deadline is no timeout, even if
// its output ends only afterwards.
func (b *Backend) Exec(ctx context.Context, ref backend.Ref, command []string, streams backend.Streams, created func(execID string)) (int, error) {
	c, s, err := b.open(ctx, ref)
	if err != nil {
		return 0, err
	}
	if c.cached().exit != nil || len(s.process.Args) == 0 {
		return 0, errclass.WrongState.Errorf("container %s has exited", c.id)
	}
	scratch, err := b.scratchDir()
	if err != nil {
		return 0, err
	}
	process := *s.process
	process.Args, process.Terminal = command, false
	if streams.TTY {
		ocispec.UseTerminal(&process)
	}
	encoded, err := typeurl.MarshalAnyToProto(&process)
	if err != nil {
		return 0, fmt.Errorf("encode the command: %w", err)
	}
	e := &execution{backend: b, sandboxed: s.sandboxed, containerID: c.id, id: "exec-" + rand.Text(), streams: streams}
	e.request = &tasksapi.ExecProcessRequest{ContainerID: c.id, ExecID: e.id, Spec: encoded, Terminal: streams.TTY}
	created(e.id)
	code, err := e.run(ctx, scratch)
	go e.delete(ctx)
	if err != nil && ctx.Err() != nil {
		return 0, ctx.Err()
	}
	return code, err
}

func (e *execution) run(ctx context.Context, scratch string) (int, error) {
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	pid, err := e.start(ctx, scratch)
	if err != nil {
		return 0, err
	}
	for _, output := range e.outputs {
		go output.run(ctx, abort)
	}
	end := <-e.ended
	finish := (*outputPump).processEnded
	if end.err != nil {
		abort(containerdapi.Failure("wait for the command", end.err))
		e.kill(ctx, pid)
		finish = (*outputPump).abandon
	}
	for _, output := range e.outputs {
		finish(output)
	}
	for _, output := range e.outputs {
		<-output.done
	}
	if end.err == nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return end.code, nil
	}
	return end.code, context.Cause(ctx)
}

// start is not cut short by a cancellation, or there could be a process whose PID we never learn.
func (e *execution) start(ctx context.Context, scratch string) (int, error) {
	// The FIFOs need no names once this returns, because both ends have them open by then.
	defer func() {
		for _, fifo := range e.fifos {
			_ = os.Remove(fifo)
		}
	}()
	if err := e.makeStreams(filepath.Join(scratch, e.id)); err != nil {
		return 0, err
	}
	if _, err := e.backend.api.Tasks.Exec(ctx, e.request); err != nil {
		return 0, containerdapi.Failure("prepare the command", err)
	}
	e.ended = make(chan execResult, 1)
	running, exited := context.WithCancel(ctx)
	go func() {
		defer exited()
		reply, err := e.backend.api.Wait(ctx, e.containerID, e.id)
		e.ended <- execResult{int(reply.GetExitStatus()), err}
	}()
	reply, err := e.backend.api.Tasks.Start(context.WithoutCancel(ctx), &tasksapi.StartRequest{ContainerID: e.containerID, ExecID: e.id})
	if err != nil {
		if reason := status.Convert(err).Message(); execRefused(reason) {
			return 0, backend.ExecRefused{Reason: reason}
		}
		return 0, containerdapi.Failure("start the command", err)
	}
	if e.streams.TTY {
		go e.backend.followSize(ctx, e.containerID, e.id, e.streams)
	}
	if e.streams.Stdin != nil {
		stdin, err := openInput(running, e.request.GetStdin(), math.MaxInt64)
		if errors.Is(err, unix.ENXIO) && ctx.Err() == nil {
			// The command has ended, and Kata's Go shim has closed its stdin already.
			return int(reply.GetPid()), nil
		}
		if err != nil {
			e.kill(ctx, int(reply.GetPid()))
			return 0, fmt.Errorf("open the command's stdin: %w", err)
		}
		context.AfterFunc(ctx, func() { _ = stdin.Close() })
		go e.feed(ctx, stdin)
	}
	return int(reply.GetPid()), nil
}

func (e *execution) makeStreams(prefix string) error {
	request := e.request
	if e.streams.Stdin != nil {
		request.Stdin = prefix + "-stdin"
		e.fifos = append(e.fifos, request.GetStdin())
		if err := makeFIFO(request.GetStdin()); err != nil {
			return err
		}
	}
	var err error
	if request.Stdout, err = e.makeOutput(prefix+"-stdout", e.streams.Stdout); err != nil || e.streams.TTY {
		return err
	}
	request.Stderr, err = e.makeOutput(prefix+"-stderr", e.streams.Stderr)
	return err
}

// makeOutput makes a FIFO even for a stream that nobody wants: the shim takes both or neither.
func (e *execution) makeOutput(path string, to io.Writer) (string, error) {
	e.fifos = append(e.fifos, path)
	if err := makeFIFO(path); err != nil {
		return "", err
	}
	fifo, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return "", err
	}
	e.outputs = append(e.outputs, newOutputPump(fifo, to, e.awaitShim))
	return path, nil
}

// awaitShim returns once the shim has shown that it is running.
func (e *execution) awaitShim(ctx context.Context) {
	_, _ = e.backend.api.Process(ctx, e.containerID, e.id)
}

// EndExec implements backend.Commands.
func (b *Backend) EndExec(ctx context.Context, ref backend.Ref, execID string) error {
	c, s, err := b.open(ctx, ref)
	if err != nil {
		return err
	}
	process, err := b.api.Process(ctx, c.id, execID)
	if err != nil {
		return containerdapi.Failure("ask for the command", err)
	}
	e := &execution{backend: b, sandboxed: s.sandboxed, containerID: c.id, id: execID}
	if status := process.GetStatus(); status != task.Status_CREATED && status != task.Status_STOPPED {
		e.kill(ctx, int(process.GetPid()))
		if _, err := b.api.Wait(ctx, c.id, execID); err != nil {
			return containerdapi.Failure("wait for the command to die", err)
		}
	}
	_, err = b.api.Tasks.DeleteProcess(ctx, &tasksapi.DeleteProcessRequest{ContainerID: c.id, ExecID: execID})
	return containerdapi.Failure("delete the command", err)
}

func (e *execution) feed(ctx context.Context, stdin *os.File) {
	_, err := io.Copy(stdin, e.streams.Stdin)
	_ = stdin.Close()
	// Closing a terminal's input would hang it up, and lose what the command has yet to print.
	if !e.streams.TTY && !errors.Is(err, os.ErrClosed) {
		e.backend.closeInput(ctx, e.containerID, e.id)
	}
}

// delete makes the shim forget the command. The shim first waits for background children to close
// their output (execProcess.delete in containerd's cmd/containerd-shim-runc-v2/process/exec.go). We empty
// the FIFOs meanwhile, or it would block on a full one.
func (e *execution) delete(ctx context.Context) {
	ctx, cancel := detach(ctx)
	defer cancel()
	for _, output := range e.outputs {
		go output.discardRest()
	}
	request := &tasksapi.DeleteProcessRequest{ContainerID: e.containerID, ExecID: e.id}
	if _, err := e.backend.api.Tasks.DeleteProcess(ctx, request); containerdapi.IgnoreNotFound(err) != nil {
		// The shim refuses while the command runs. It was killed a moment ago, and has yet to die.
		_, _ = e.backend.api.Wait(ctx, e.containerID, e.id)
		_, _ = e.backend.api.Tasks.DeleteProcess(ctx, request)
	}
}
