package docker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/docker/docker/api/types"
	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/pkg/stdcopy"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
)

// detachKeys is a sequence that nobody types. Docker always listens for one on a terminal, and holds back
// each key that begins it (copyEscapable in moby's daemon/internal/stream/attach.go). Its default begins with Ctrl-P.
const detachKeys = "ctrl-^,ctrl-_,ctrl-^,ctrl-],ctrl-_,ctrl-@,ctrl-],ctrl-^,ctrl-@,ctrl-_,ctrl-],ctrl-@"

// writePatience is how long an ended session waits for a write to its caller's stream to return.
const writePatience = 250 * time.Millisecond

// session carries the streams of one exec or attach.
type session struct {
	conn        types.HijackedResponse
	streams     backend.Streams
	containerID string
	// raw is set where the process has a terminal, whose output is one stream without frames.
	raw bool
	// keepStdin stops the end of stdin from being passed on.
	keepStdin bool
	// pid returns the process's host PID, or 0 if it has ended.
	pid    func(context.Context) (int, error)
	resize func(context.Context, container.ResizeOptions) error

	buffer *outputBuffer
	cancel context.CancelFunc
	// copied is closed when output has ended, with copyErr as the result.
	copied  chan struct{}
	copyErr error
}

// start begins copying. The session outlives ctx, until close.
func (s *session) start(ctx context.Context) {
	ctx, s.cancel = context.WithCancel(context.WithoutCancel(ctx))
	s.buffer = newOutputBuffer(func() { go s.watchExit(ctx) })
	s.copied = make(chan struct{})
	go s.receive()
	go s.deliver()
	if s.streams.Stdin != nil {
		go s.send()
	}
	if s.streams.Resize != nil {
		go s.followSize(ctx)
	}
}

func (s *session) close() {
	s.cancel()
	s.conn.Close()
	s.buffer.abort()
	select {
	case <-s.copied:
	case <-time.After(writePatience):
	}
}

// endAfterRest ends the output of a process that is gone. The rest gets the 2 s that Docker gives it after any exit.
func (s *session) endAfterRest() {
	s.buffer.processEnded()
	_ = s.conn.Conn.SetReadDeadline(time.Now().Add(2 * time.Second))
}

func (s *session) receive() {
	_, err := io.Copy(s.buffer, struct{ io.Reader }{s.conn.Reader})
	if errors.Is(err, syscall.ECONNRESET) || errors.Is(err, os.ErrDeadlineExceeded) {
		// Docker closed with some of our stdin unread, after all of its output, or endAfterRest has ended it.
		err = nil
	}
	s.buffer.finish(cmp.Or(classify(err), io.EOF))
}

func (s *session) deliver() {
	defer close(s.copied)
	stdout, stderr := orDiscard(s.streams.Stdout), orDiscard(s.streams.Stderr)
	var err error
	if s.raw {
		_, err = io.Copy(stdout, s.buffer)
	} else {
		_, err = stdcopy.StdCopy(stdout, stderr, s.buffer)
	}
	if err != nil {
		s.copyErr = fmt.Errorf("copy output: %w", err)
	}
}

func orDiscard(w io.Writer) io.Writer {
	if w == nil {
		return io.Discard
	}
	return w
}

// send copies stdin. It is no error if the process stops reading it.
func (s *session) send() {
	_, _ = io.Copy(s.conn.Conn, s.streams.Stdin)
	if !s.keepStdin {
		_ = s.conn.CloseWrite()
	}
}

func (s *session) followSize(ctx context.Context) {
	s.streams.FollowResizes(ctx, func(size backend.TerminalSize) {
		if !s.raw || size.Width == 0 || size.Height == 0 {
			return
		}
		if err := s.resize(ctx, container.ResizeOptions{Width: uint(size.Width), Height: uint(size.Height)}); err != nil {
			logrus.WithError(err).WithField("container", s.containerID).Debug("The terminal was not resized")
		}
	})
}
