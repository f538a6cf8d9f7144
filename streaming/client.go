package streaming

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"time"
)

const (
	// idleTimeout is kubelet's default for its own end.
	idleTimeout = 4 * time.Hour
	// closeGrace is how long an ended session may take to tell its client why.
	closeGrace = 2 * time.Second
)

var (
	errClientGone = errors.New("the client disconnected")
	errIdle       = fmt.Errorf("the stream was idle for %s", idleTimeout)
)

// client is the response writer of one session. Its context ends when the connection does.
type client struct {
	http.ResponseWriter
	ctx  context.Context
	end  context.CancelCauseFunc
	conn atomic.Pointer[clientConn]
}

func newClient(ctx context.Context, w http.ResponseWriter) *client {
	c := &client{ResponseWriter: w}
	c.ctx, c.end = context.WithCancelCause(ctx)
	return c
}

// Hijack gives the protocol libraries a clientConn in place of the bare socket.
func (c *client) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	socket, buffered, err := http.NewResponseController(c.ResponseWriter).Hijack()
	if err != nil {
		return nil, nil, err
	}
	early, _ := buffered.Peek(buffered.Reader.Buffered())
	conn := &clientConn{Conn: socket, input: io.MultiReader(bytes.NewReader(early), socket), end: c.end}
	conn.idle = time.AfterFunc(idleTimeout, func() { c.end(errIdle) })
	c.conn.Store(conn)
	// A client that has stopped reading must not hold an ended session in a write.
	context.AfterFunc(c.ctx, func() {
		if !conn.closed.Load() {
			time.AfterFunc(closeGrace, c.close)
		}
	})
	return conn, bufio.NewReadWriter(bufio.NewReader(conn), bufio.NewWriter(conn)), nil
}

func (c *client) close() {
	if conn := c.conn.Load(); conn != nil {
		_ = conn.Close()
	}
	c.end(errClientGone)
}

// notReading reports whether no read of the connection is under way, as when the command leaves its stdin unread.
// A disconnect would then go unnoticed.
func (c *client) notReading() bool {
	conn := c.conn.Load()
	return conn != nil && !conn.reading.Load()
}

// clientConn ends the session when the connection fails or idles, and closes without loss.
type clientConn struct {
	net.Conn
	input   io.Reader
	end     context.CancelCauseFunc
	idle    *time.Timer
	reading atomic.Bool
	closed  atomic.Bool
}

func (c *clientConn) Read(buffer []byte) (int, error) {
	if c.closed.Load() {
		return 0, io.EOF
	}
	c.reading.Store(true)
	n, err := c.input.Read(buffer)
	c.reading.Store(false)
	if c.closed.Load() {
		return 0, io.EOF
	}
	c.recordIO(err)
	return n, err
}

func (c *clientConn) Write(data []byte) (int, error) {
	n, err := c.Conn.Write(data)
	c.recordIO(err)
	return n, err
}

// recordIO ends the session after a failed read or write, and restarts the idle timer after any other.
func (c *clientConn) recordIO(err error) {
	if err != nil {
		c.end(errClientGone)
		return
	}
	c.idle.Reset(idleTimeout)
}

// Close shuts our half and waits in the background for the client to shut its own. A closed socket
// would answer the client's next ping with a reset, which discards the output that it has yet to read.
func (c *clientConn) Close() error {
	if c.closed.Swap(true) {
		return nil
	}
	c.end(errClientGone)
	err := closeWrite(c.Conn)
	// The client may be paused, as behind a pager. TCP keep-alive finds one that is gone.
	_ = c.SetReadDeadline(time.Now().Add(idleTimeout))
	go func() {
		_, _ = io.Copy(io.Discard, c.Conn)
		_ = c.Conn.Close()
		c.idle.Stop()
	}()
	return err
}

func closeWrite(conn net.Conn) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return conn.Close()
}
