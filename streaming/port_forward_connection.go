package streaming

import (
	"context"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"
)

const (
	// firstOutputDelay lets the half-close of a client that sends its request and ends at once arrive
	// before the pod's first output leaves, so that it does not look like an abort.
	firstOutputDelay = 10 * time.Millisecond
	// A connection that looks aborted is closed once the pod has gone on sending in abortedTicks ticks.
	// Counting ticks, and only busy ones, spares a pod that is slow to answer and a server that was stalled.
	abortTick    = time.Second
	abortedTicks = 3
)

var errReset = errors.New("the client reset the stream")

// forwarder carries the connections of one port-forward session.
type forwarder struct {
	client  *client
	runtime Runtime
	// spdy is false for WebSocket channels, where each port has its own errors and there is no half-close.
	spdy bool
	// open counts the connections that the pod has accepted and not finished.
	open atomic.Int32
}

// PortForward forwards one connection. Either side may finish sending and go on receiving.
//
// kubectl ends the whole session on any error (handleConnection in client-go's tools/portforward). So
// over SPDY a connection that breaks just ends, and a failed dial is reported only if no other is open.
func (f *forwarder) PortForward(_ context.Context, podID, _ string, port int32, stream io.ReadWriteCloser) error {
	// The library passes context.Background() (portforward/httpstream.go in k8s.io/cri-streaming), so use the session's.
	ctx := f.client.ctx
	pod, err := f.runtime.Dial(ctx, podID, port)
	if err == nil {
		f.open.Add(1)
		err = (&connection{stream: stream, pod: pod, inputEnded: make(chan struct{})}).forward(ctx)
		f.open.Add(-1)
	} else {
		go discard(stream)
		if f.spdy {
			awaitAccepted(stream)
		}
	}
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case err == nil || !f.spdy || (pod == nil && f.open.Load() == 0):
		return err
	}
	logrus.WithFields(logrus.Fields{"pod": podID, "port": port}).WithError(err).Debug("A forwarded connection failed")
	return nil
}

// awaitAccepted returns once the client has been told that its SPDY stream is accepted, which any write
// waits for. The library resets the stream after an error without waiting for that (httpStreamReceived in
// k8s.io/cri-streaming's portforward/httpstream.go), and the client would see "Stream reset" in place of the error.
func awaitAccepted(stream io.Writer) { _, _ = stream.Write(nil) }

// discard reads input that has nowhere to go. Left unread, it would block the client's other connections.
func discard(stream io.Reader) { _, _ = io.Copy(io.Discard, stream) }

// connection joins one stream of the client to one socket in the pod.
type connection struct {
	stream io.ReadWriteCloser
	pod    net.Conn
	// output counts the bytes that the pod has sent.
	output     atomic.Int64
	inputEnded chan struct{}
}

// forward returns when the pod's output has ended. The socket stays open until the client's input has too.
func (c *connection) forward(ctx context.Context) error {
	forwarding, release := context.WithCancel(ctx)
	context.AfterFunc(forwarding, func() { _ = c.pod.Close() })
	outputEnded := make(chan struct{})
	defer close(outputEnded)
	go func() {
		defer release()
		input, interrupted := c.copyInput()
		close(c.inputEnded)
		c.awaitEnd(outputEnded, input, interrupted)
	}()

	select {
	case <-c.inputEnded:
	case <-time.After(firstOutputDelay):
	}
	_, err := io.Copy(c, c.pod)
	if err != nil {
		release()
	}
	return err
}

// copyInput returns how much the client sent, and whether the pod's output came between its last byte and its end.
func (c *connection) copyInput() (input int64, interrupted bool) {
	buffer := make([]byte, 32<<10)
	for before := int64(0); ; before = c.output.Load() {
		n, err := c.stream.Read(buffer)
		interrupted = c.output.Load() != before
		input += int64(n)
		if n > 0 {
			if _, err := c.pod.Write(buffer[:n]); err != nil {
				// What the pod sent before it closed can still be read.
				discard(c.stream)
				return input, false
			}
		}
		if err != nil {
			_ = closeWrite(c.pod)
			return input, interrupted
		}
	}
}

// awaitEnd follows the end of the client's input. It returns when the pod has finished or the client has left.
//
// The protocol cannot tell an abort from a half-close. kubectl closes the stream for both; its later Reset
// sends nothing on a closed stream, and it then drops our data unseen (resetStream in moby/spdystream).
// But a half-close follows the client's own last byte, while an abort interrupts the pod's answer.
func (c *connection) awaitEnd(outputEnded <-chan struct{}, input int64, interrupted bool) {
	ticker := time.NewTicker(abortTick)
	defer ticker.Stop()
	seen := c.output.Load()
	// A pod that echoes or converts its input may still send as much as it got, so that much is no sign of an abort.
	expected := seen + input
	for busyTicks := 0; busyTicks < abortedTicks && !c.wasReset(); {
		select {
		case <-outputEnded:
			return
		case <-ticker.C:
		}
		if now := c.output.Load(); interrupted && now > max(seen, expected) {
			seen = now
			busyTicks++
		}
	}
}

// wasReset must be polled: a SPDY stream reports a reset as a plain end of input, and accepts writes for ever.
func (c *connection) wasReset() bool {
	stream, ok := c.stream.(interface{ IsFinished() bool })
	return ok && stream.IsFinished()
}

// Write passes the pod's output on. It counts first, so that the count is ahead of the client's reaction.
func (c *connection) Write(data []byte) (int, error) {
	if c.wasReset() {
		return 0, errReset
	}
	c.output.Add(int64(len(data)))
	return c.stream.Write(data)
}
