package containerd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/host/poll"
)

// A pipeReader is the reading end of a FIFO. Tests put a pipe in its place whose deadlines use virtual time.
type pipeReader interface {
	io.ReadCloser
	syscall.Conn
	SetReadDeadline(time.Time) error
}

func makeFIFO(path string) error {
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return fmt.Errorf("make the FIFO %s: %w", path, err)
	}
	return nil
}

// openInput opens a FIFO for writing once the shim reads it. The shim opens its end in the background
// (copyPipes in containerd's cmd/containerd-shim-runc-v2/process/io.go), and what is written before then could be lost.
func openInput(ctx context.Context, path string, limit time.Duration) (fifo *os.File, err error) {
	poll.Quick.For(ctx, limit, func() bool {
		fifo, err = os.OpenFile(path, os.O_WRONLY|unix.O_NONBLOCK, 0)
		return !errors.Is(err, unix.ENXIO)
	})
	return fifo, err
}

// readNow reads what a FIFO holds, whatever its deadline.
func readNow(fifo syscall.Conn, buffer []byte) (n int) {
	if raw, err := fifo.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { n, _ = unix.Read(int(fd), buffer) })
	}
	return max(n, 0)
}
