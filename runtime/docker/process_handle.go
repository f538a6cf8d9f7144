package docker

import (
	"bytes"
	"context"
	"errors"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// process is a pidfd of a container's process, which no reuse of its PID can redirect.
type process struct {
	file *os.File
	raw  syscall.RawConn
}

// openProcess returns os.ErrProcessDone unless pid is a process of this container.
func openProcess(pid int, containerID string) (*process, error) {
	fd, err := unix.PidfdOpen(pid, 0)
	if errors.Is(err, unix.ESRCH) {
		return nil, os.ErrProcessDone
	}
	if err != nil {
		return nil, err
	}
	// A descriptor that does not block is waited for by Go's poller, not by a thread.
	err = unix.SetNonblock(fd, true)
	p := &process{file: os.NewFile(uintptr(fd), "pidfd")}
	if err == nil {
		p.raw, err = p.file.SyscallConn()
	}
	if err == nil && !inContainer(pid, containerID) {
		err = os.ErrProcessDone
	}
	if err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

func inContainer(pid int, containerID string) bool {
	cgroups, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/cgroup")
	return err == nil && containerID != "" && bytes.Contains(cgroups, []byte(containerID))
}

func (p *process) signal(signal syscall.Signal) error {
	var sent error
	err := p.raw.Control(func(fd uintptr) { sent = unix.PidfdSendSignal(int(fd), signal, nil, 0) })
	return errors.Join(err, sent)
}

// wait reports whether the process ended before ctx did.
func (p *process) wait(ctx context.Context) bool {
	defer context.AfterFunc(ctx, p.close)()
	return p.raw.Read(func(fd uintptr) bool {
		for {
			ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			if !errors.Is(err, unix.EINTR) {
				return ready > 0
			}
		}
	}) == nil
}

func (p *process) close() { _ = p.file.Close() }
