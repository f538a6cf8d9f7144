package streaming

import (
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

// halfPipe is one end of a connection in memory that can be half-closed.
type halfPipe struct {
	net.Conn
	output net.Conn
}

func newHalfPipe() (near, far halfPipe) {
	near.Conn, far.output = net.Pipe()
	far.Conn, near.output = net.Pipe()
	return near, far
}

func (p halfPipe) Write(data []byte) (int, error) { return p.output.Write(data) }
func (p halfPipe) CloseWrite() error              { return p.output.Close() }

func (p halfPipe) Close() error {
	_ = p.CloseWrite()
	return p.Conn.Close()
}

func TestAnAbortIsToldFromAHalfClose(t *testing.T) {
	const lines = 100
	for name, c := range map[string]struct {
		request string
		// The client reads readFirst lines before it ends its input. The pod pauses after each of its lines.
		readFirst, answer int
		pause             time.Duration
		whole             bool
	}{
		"long answer after a half-close":  {request: "GET", answer: lines, pause: time.Second, whole: true},
		"long answer to no request":       {answer: lines, pause: time.Second, whole: true},
		"late last word":                  {request: "GET", readFirst: 1, answer: 3, pause: time.Hour, whole: true},
		"slow echo":                       {request: strings.Repeat("x\n", lines), readFirst: 1, answer: lines, pause: time.Second, whole: true},
		"download that the client aborts": {request: "GET", readFirst: 1, answer: lines, pause: time.Second / 3},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				client, stream := newHalfPipe()
				socket, pod := newHalfPipe()
				go func() {
					_ = (&connection{stream: stream, pod: socket, inputEnded: make(chan struct{})}).forward(t.Context())
					_ = stream.Close()
				}()
				go discard(pod)
				podDone := make(chan struct{})
				go func() {
					defer close(podDone)
					defer func() { _ = pod.Close() }()
					for range c.answer {
						_, _ = io.WriteString(pod, "x\n")
						time.Sleep(c.pause)
					}
				}()

				_, _ = io.WriteString(client, c.request)
				first, _ := io.ReadFull(client, make([]byte, 2*c.readFirst))
				_ = client.CloseWrite()
				start := time.Now()
				if received := first + len(readAll(client)); c.whole {
					assert.Equal(t, 2*c.answer, received)
				} else {
					assert.LessOrEqual(t, time.Since(start), 4*time.Second)
				}
				<-podDone
			})
		})
	}
}

// refusingRuntime is a pod on which nothing listens.
type refusingRuntime struct{ Runtime }

func (refusingRuntime) Dial(context.Context, string, int32) (net.Conn, error) {
	return nil, syscall.ECONNREFUSED
}

// unacceptedStream holds back writes until it is accepted, as a SPDY stream does.
type unacceptedStream struct {
	io.ReadCloser
	accepted chan struct{}
}

func (s unacceptedStream) Write(data []byte) (int, error) {
	<-s.accepted
	return len(data), nil
}

func TestARefusalDoesNotOvertakeTheStreamsAcceptance(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := &forwarder{client: &client{ctx: t.Context()}, runtime: refusingRuntime{}, spdy: true}
		stream, result := unacceptedStream{http.NoBody, make(chan struct{})}, make(chan error, 1)
		go func() { result <- f.PortForward(t.Context(), "pod", "", 81, stream) }()
		synctest.Wait()
		assert.Empty(t, result)
		close(stream.accepted)
		assert.ErrorIs(t, <-result, syscall.ECONNREFUSED)
	})
}
