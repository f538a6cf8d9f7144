package recorder

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/fifo"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// A container asks for a rare behaviour by having one of these in its environment, with the value 1.
const (
	// LateExitCode shows the task as stopped, with the code 0, until a second wait for it arrives.
	LateExitCode = "RECORDER_LATE_EXIT_CODE"
	// OOMEvent reports an OOM kill as the task starts.
	OOMEvent = "RECORDER_OOM_EVENT"
)

// A process is a container's task, or a command in it.
type process struct {
	name                  string
	spec                  *specs.Process
	stdin, stdout, stderr string

	status  atomic.Int32
	command *exec.Cmd
	input   io.WriteCloser
	// inputEnded closes when stdin has no writer left, or the output has ended.
	inputEnded chan struct{}

	waits      atomic.Int32
	secondWait chan struct{}
	// exited closes once code and exitedAt are set.
	exited   chan struct{}
	code     uint32
	exitedAt *timestamppb.Timestamp
}

// newProcess refuses a stream that is no FIFO, which Kata's Rust shim could not poll.
func newProcess(name string, spec *specs.Process, stdin, stdout, stderr string) (*process, error) {
	for _, path := range []string{stdin, stdout, stderr} {
		if kind := streamKind(path); kind != noStream && kind != fifoStream {
			return nil, fmt.Errorf("%s is not a FIFO", path)
		}
	}
	p := &process{
		name: name, spec: spec, stdin: stdin, stdout: stdout, stderr: stderr,
		inputEnded: make(chan struct{}), secondWait: make(chan struct{}), exited: make(chan struct{}),
	}
	p.status.Store(int32(task.Status_CREATED))
	return p, nil
}

// streams leaves out a terminal's stderr, which no shim uses.
func (p *process) streams(terminal bool) string {
	if terminal {
		return fmt.Sprintf("stdin=%s terminal=%s", streamKind(p.stdin), streamKind(p.stdout))
	}
	return fmt.Sprintf("stdin=%s stdout=%s stderr=%s", streamKind(p.stdin), streamKind(p.stdout), streamKind(p.stderr))
}

func (p *process) asksFor(behaviour string) bool { return slices.Contains(p.spec.Env, behaviour+"=1") }

func (p *process) is(status task.Status) bool { return task.Status(p.status.Load()) == status }

// start treats the streams as Kata's Go shim does. It opens them only now, holds no writer of stdin,
// and closes stdin when the output ends.
func (p *process) start() error {
	args := p.spec.Args
	if p.name == Sandbox {
		args = []string{"sleep", "86400"}
	}
	if _, err := exec.LookPath(args[0]); err != nil {
		return fmt.Errorf("cannot enter container, with err the file %s was not found", args[0])
	}
	p.command = exec.CommandContext(context.Background(), args[0], args[1:]...)
	p.command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	var opened []io.Closer
	for output, path := range map[*io.Writer]string{&p.command.Stdout: p.stdout, &p.command.Stderr: p.stderr} {
		if path != "" {
			file, err := os.OpenFile(path, os.O_RDWR, 0)
			if err != nil {
				return err
			}
			*output, opened = file, append(opened, file)
		}
	}
	if p.stdin != "" {
		input, err := p.copyInput()
		if err != nil {
			return err
		}
		opened = append(opened, input)
	}
	if err := p.command.Start(); err != nil {
		return err
	}
	p.status.Store(int32(task.Status_RUNNING))
	go p.wait(opened)
	return nil
}

func (p *process) copyInput() (io.Closer, error) {
	from, err := fifo.OpenFifo(context.Background(), p.stdin, syscall.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if p.input, err = p.command.StdinPipe(); err != nil {
		return nil, err
	}
	go func() {
		defer close(p.inputEnded)
		_, _ = io.Copy(p.input, from)
	}()
	return from, nil
}

func (p *process) wait(opened []io.Closer) {
	_ = p.command.Wait()
	p.signal(syscall.SIGKILL)
	for _, file := range opened {
		_ = file.Close()
	}
	p.status.Store(int32(task.Status_STOPPED))
	if p.asksFor(LateExitCode) {
		<-p.secondWait
	}
	p.code, p.exitedAt = uint32(p.command.ProcessState.ExitCode()), timestamppb.Now()
	if status, _ := p.command.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		p.code = 128 + uint32(status.Signal())
	}
	close(p.exited)
}

func (p *process) signal(signal syscall.Signal) { _ = syscall.Kill(-p.command.Process.Pid, signal) }

// exit returns zeros until the exit is known.
func (p *process) exit() (uint32, *timestamppb.Timestamp) {
	select {
	case <-p.exited:
		return p.code, p.exitedAt
	default:
		return 0, nil
	}
}
