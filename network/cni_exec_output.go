package network

import (
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// outputPipe collects the start of a plugin's output. exec.Cmd's own pipes are closed unread when
// WaitDelay passes, which loses the plugin's result if this process is stalled just then.
type outputPipe struct {
	reader, writer *os.File
	head           headBuffer
	copied         chan struct{}
}

func newOutputPipe(limit int) (*outputPipe, error) {
	reader, writer, err := os.Pipe()
	if err != nil {
		return nil, fmt.Errorf("make a pipe for a CNI plugin: %w", err)
	}
	p := &outputPipe{reader: reader, writer: writer, head: headBuffer{limit: limit}, copied: make(chan struct{})}
	go func() {
		defer close(p.copied)
		_, _ = io.Copy(&p.head, reader)
	}()
	return p, nil
}

// finish is called after the plugin has exited. It waits until the deadline for children that still hold the pipe.
// It then reads what is left in the pipe, so the plugin's own output is complete however late we are.
func (p *outputPipe) finish(deadline time.Time) []byte {
	defer func() { _ = p.reader.Close() }()
	_ = p.writer.Close()
	_ = p.reader.SetReadDeadline(deadline)
	<-p.copied

	var unread uint32
	if raw, err := p.reader.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { unread, _ = unix.IoctlGetUint32(int(fd), unix.TIOCINQ) })
	}
	_ = p.reader.SetReadDeadline(time.Time{})
	_, _ = io.CopyN(&p.head, p.reader, int64(unread))
	return p.head.kept
}

// headBuffer keeps the start of what is written to it.
type headBuffer struct {
	kept  []byte
	limit int
}

func (b *headBuffer) Write(data []byte) (int, error) {
	b.kept = append(b.kept, data[:min(len(data), b.limit-len(b.kept))]...)
	return len(data), nil
}
