package testbed

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/gorilla/websocket"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/transport/spdy"
	utilexec "k8s.io/client-go/util/exec"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Protocol is a transport for exec, attach and port-forward.
type Protocol string

// The two transports. Exec and attach over WebSocket prefer v5.channel.k8s.io, which alone can close stdin.
const (
	SPDY      Protocol = "spdy"
	WebSocket Protocol = "websocket"
)

// Protocols lists the transports, for a test that loops over them.
var Protocols = []Protocol{SPDY, WebSocket}

// StreamExec runs a command through Exec, asking for the streams that are set, and returns its exit code.
func (c *Container) StreamExec(ctx context.Context, protocol Protocol, streams remotecommand.StreamOptions, command ...string) (int, error) {
	response, err := c.client.Runtime.Exec(ctx, &runtimeapi.ExecRequest{
		ContainerId: c.ID, Cmd: command, Tty: streams.Tty,
		Stdin: streams.Stdin != nil, Stdout: streams.Stdout != nil, Stderr: streams.Stderr != nil,
	})
	if err != nil {
		return 0, err
	}
	err = Stream(ctx, protocol, response.GetUrl(), streams)
	if exit, ok := errors.AsType[utilexec.CodeExitError](err); ok {
		return exit.Code, nil
	}
	return 0, err
}

// Attach attaches the streams that are set, until the server or the context ends the session.
func (c *Container) Attach(ctx context.Context, protocol Protocol, streams remotecommand.StreamOptions) error {
	response, err := c.client.Runtime.Attach(ctx, &runtimeapi.AttachRequest{
		ContainerId: c.ID, Tty: streams.Tty,
		Stdin: streams.Stdin != nil, Stdout: streams.Stdout != nil, Stderr: streams.Stderr != nil,
	})
	if err != nil {
		return err
	}
	return Stream(ctx, protocol, response.GetUrl(), streams)
}

// Stream connects to a URL that Exec or Attach returned.
func Stream(ctx context.Context, protocol Protocol, address string, streams remotecommand.StreamOptions) error {
	parsed, err := url.Parse(address)
	if err != nil {
		return err
	}
	var executor remotecommand.Executor
	if protocol == WebSocket {
		executor, err = remotecommand.NewWebSocketExecutorForProtocols(&rest.Config{}, http.MethodGet, address, "v5.channel.k8s.io", "v4.channel.k8s.io")
	} else {
		executor, err = remotecommand.NewSPDYExecutor(&rest.Config{}, http.MethodPost, parsed)
	}
	if err != nil {
		return err
	}
	return executor.StreamWithContext(ctx, streams)
}

// PortForward opens one connection to a port of the pod, which lasts at most until the test ends.
// What the server reports on its error stream comes out as an error from Read.
// Over SPDY the connection also has a method CloseWrite() error.
func (p *Pod) PortForward(protocol Protocol, port int32) io.ReadWriteCloser {
	t := p.client.t
	t.Helper()
	address := mustCall(t, p.client.Runtime.PortForward, &runtimeapi.PortForwardRequest{PodSandboxId: p.ID, Port: []int32{port}}).GetUrl()
	var (
		conn io.ReadWriteCloser
		err  error
	)
	if protocol == WebSocket {
		conn, err = forwardOverWebSocket(address)
	} else {
		conn, err = forwardOverSPDY(address, port)
	}
	require.NoError(t, err, "connect to %s", address)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

type spdyForward struct {
	io.Closer
	data     io.ReadWriteCloser
	problems io.Reader
}

func forwardOverSPDY(address string, port int32) (io.ReadWriteCloser, error) {
	parsed, err := url.Parse(address)
	if err != nil {
		return nil, err
	}
	transport, upgrader, err := spdy.RoundTripperFor(&rest.Config{})
	if err != nil {
		return nil, err
	}
	dialer := spdy.NewDialerForStreaming(upgrader, &http.Client{Transport: transport}, http.MethodPost, parsed)
	conn, _, err := dialer.Dial(portforward.PortForwardProtocolV1Name)
	if err != nil {
		return nil, err
	}
	open := func(kind string) (io.ReadWriteCloser, error) {
		headers := http.Header{}
		headers.Set("streamType", kind)
		headers.Set("port", strconv.Itoa(int(port)))
		headers.Set("requestID", "0")
		return conn.CreateStream(headers)
	}
	problems, err := open("error")
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	data, err := open("data")
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	// An unread stream would hold up the whole connection.
	reported, report := io.Pipe()
	go func() {
		text, _ := io.ReadAll(problems)
		_ = report.CloseWithError(forwardError(text))
	}()
	return &spdyForward{Closer: conn, data: data, problems: reported}, nil
}

func forwardError(text []byte) error {
	if len(text) == 0 {
		return io.EOF
	}
	return fmt.Errorf("port-forward: %s", text)
}

func (f *spdyForward) Read(buffer []byte) (int, error) {
	n, err := f.data.Read(buffer)
	if errors.Is(err, io.EOF) {
		// As kubectl does: the server has its last word only when both directions have ended.
		_ = f.data.Close()
		_, err = f.problems.Read(nil)
	}
	return n, err
}

func (f *spdyForward) Write(data []byte) (int, error) { return f.data.Write(data) }

func (f *spdyForward) CloseWrite() error { return f.data.Close() }

// webSocketForward speaks v4.channel.k8s.io: a message starts with its channel, and each channel with the port.
type webSocketForward struct {
	conn    *websocket.Conn
	greeted [2]bool
	pending []byte
}

const dataChannel, errorChannel = 0, 1

func forwardOverWebSocket(address string) (io.ReadWriteCloser, error) {
	dialer := websocket.Dialer{Subprotocols: []string{"v4.channel.k8s.io"}, HandshakeTimeout: Patience}
	conn, response, err := dialer.Dial(strings.Replace(address, "http", "ws", 1), nil)
	if err != nil {
		return nil, err
	}
	return &webSocketForward{conn: conn}, response.Body.Close()
}

func (f *webSocketForward) Read(buffer []byte) (int, error) {
	for len(f.pending) == 0 {
		_, message, err := f.conn.ReadMessage()
		switch {
		case websocket.IsCloseError(err, websocket.CloseNormalClosure):
			return 0, io.EOF
		case err != nil:
			return 0, err
		case len(message) < 2 || message[0] > errorChannel:
		case !f.greeted[message[0]]:
			f.greeted[message[0]] = true
		case message[0] == errorChannel:
			return 0, forwardError(message[1:])
		default:
			f.pending = message[1:]
		}
	}
	n := copy(buffer, f.pending)
	f.pending = f.pending[n:]
	return n, nil
}

func (f *webSocketForward) Write(data []byte) (int, error) {
	if err := f.conn.WriteMessage(websocket.BinaryMessage, append([]byte{dataChannel}, data...)); err != nil {
		return 0, err
	}
	return len(data), nil
}

func (f *webSocketForward) Close() error { return f.conn.Close() }
