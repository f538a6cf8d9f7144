package host

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Process is a pidfd of a container's process, which no reuse of its PID can redirect.
type Process struct {
	file *os.File
	raw  syscall.RawConn
}

// OpenProcess returns os.ErrProcessDone unless pid is a process of this container.
func OpenProcess(pid int, containerID string) (*Process, error) {
	fd, err := unix.PidfdOpen(pid, 0)
	if errors.Is(err, unix.ESRCH) {
		return nil, os.ErrProcessDone
	}
	if err != nil {
		return nil, err
	}
	// A descriptor that does not block is waited for by Go's poller, not by a thread.
	err = unix.SetNonblock(fd, true)
	p := &Process{file: os.NewFile(uintptr(fd), "pidfd")}
	if err == nil {
		p.raw, err = p.file.SyscallConn()
	}
	if err == nil && !InContainer(pid, containerID) {
		err = os.ErrProcessDone
	}
	if err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

// killPatience is how long a process gets to die of SIGKILL. One in a paused container never does on cgroup v1.
const killPatience = time.Second

// Signal signals a container's main process, which is far quicker than a daemon's request: that
// starts the OCI runtime, and Docker first syncs two files. The shim kills what the process leaves
// behind either way. It reports false if the daemon must be asked after all.
func Signal(ctx context.Context, pid int, containerID string, signal syscall.Signal) bool {
	main, err := OpenProcess(pid, containerID)
	if err != nil {
		return false
	}
	defer main.Close()
	if main.Signal(signal) != nil {
		return false
	}
	if signal != syscall.SIGKILL {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, killPatience)
	defer cancel()
	return main.Wait(ctx)
}

// Signal signals this process alone.
func (p *Process) Signal(signal syscall.Signal) error {
	var sent error
	err := p.raw.Control(func(fd uintptr) { sent = unix.PidfdSendSignal(int(fd), signal, nil, 0) })
	return errors.Join(err, sent)
}

// Wait reports whether the process ended before ctx did.
func (p *Process) Wait(ctx context.Context) bool {
	defer context.AfterFunc(ctx, p.Close)()
	return p.raw.Read(func(fd uintptr) bool {
		for {
			ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			if !errors.Is(err, unix.EINTR) {
				return ready > 0
			}
		}
	}) == nil
}

// Close releases the descriptor.
func (p *Process) Close() { _ = p.file.Close() }
