package streaming

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"time"

	"golang.org/x/net/websocket"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/cri-streaming/pkg/streaming/portforward"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"
	"k8s.io/streaming/pkg/httpstream/wsstream"
)

// verdictTimeout is how long a failed write to the pod may take to show after the pod's output has ended. It cannot
// be long: an older kubectl closes its side only once we have said how the connection went.
const verdictTimeout = 100 * time.Millisecond

var errAbandoned = errors.New("the client reset the stream")

func servePortForward(runtime Runtime, client *client, request *http.Request, forward *runtimeapi.PortForwardRequest) {
	serve := func(w http.ResponseWriter, request *http.Request) {
		portforward.ServePortForward(w, request, forwarder{client, runtime}, forward.GetPodSandboxId(), "",
			&portforward.V4Options{Ports: forward.GetPort()}, noIdleTimeout, setupTimeout, portforward.SupportedProtocols)
	}
	if !wsstream.IsWebSocketRequestWithTunnelingProtocol(request) {
		serve(client, request)
		return
	}
	// kubectl and crictl forward over WebSocket by running SPDY inside it, with no second handshake.
	websocket.Server{
		Handshake: func(config *websocket.Config, _ *http.Request) error {
			if !slices.Contains(config.Protocol, portforward.WebsocketsSPDYTunnelingPortForwardV1) {
				return fmt.Errorf("none of the protocols %q is supported", config.Protocol)
			}
			config.Protocol = []string{portforward.WebsocketsSPDYTunnelingPortForwardV1}
			return nil
		},
		Handler: func(conn *websocket.Conn) {
			conn.PayloadType = websocket.BinaryFrame
			inner := request.Clone(request.Context())
			inner.Header = http.Header{}
			inner.Header.Set(httpstream.HeaderConnection, httpstream.HeaderUpgrade)
			inner.Header.Set(httpstream.HeaderUpgrade, spdy.HeaderSpdy31)
			inner.Header.Set(httpstream.HeaderProtocolVersion, portforward.ProtocolV1Name)
			serve(tunnel{conn}, inner)
		},
	}.ServeHTTP(client, request)
}

// tunnel lets the library upgrade a connection that is upgraded already. The HTTP response goes nowhere.
type tunnel struct{ conn net.Conn }

func (tunnel) Header() http.Header            { return http.Header{} }
func (tunnel) Write(body []byte) (int, error) { return len(body), nil }
func (tunnel) WriteHeader(int)                {}

func (t tunnel) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return t.conn, bufio.NewReadWriter(bufio.NewReader(t.conn), bufio.NewWriter(t.conn)), nil
}

type forwarder struct {
	client  *client
	runtime Runtime
}

// PortForward carries one connection. Either side may finish sending and go on receiving.
func (f forwarder) PortForward(_ context.Context, podID, _ string, port int32, stream io.ReadWriteCloser) error {
	// The library's context never ends.
	ctx := f.client.ctx
	pod, err := f.runtime.Dial(ctx, podID, port)
	if err != nil {
		return err
	}
	// The pod's socket closes when both directions are done, which may be after this call returns.
	carrying, release := context.WithCancel(ctx)
	context.AfterFunc(carrying, func() { _ = pod.Close() })
	sent, received := make(chan error, 1), make(chan struct{})
	defer close(received)
	go func() {
		defer release()
		_, err := io.Copy(pod, stream)
		_ = closeWrite(pod)
		sent <- err
		// Input that nobody reads would block the client's other connections.
		_, _ = io.Copy(io.Discard, stream)
		<-received
	}()

	if _, err = io.Copy(untilReset{stream}, pod); err == nil {
		_ = stream.Close()
		select {
		case err = <-sent:
		case <-time.After(verdictTimeout):
		}
	}
	if err != nil {
		release()
	}
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, errAbandoned):
		// An error would make kubectl drop its other connections too.
		return nil
	}
	return err
}

// untilReset fails once the client has reset a SPDY stream, which itself would accept writes for ever.
type untilReset struct{ stream io.Writer }

func (w untilReset) Write(data []byte) (int, error) {
	if stream, ok := w.stream.(interface{ IsFinished() bool }); ok && stream.IsFinished() {
		return 0, errAbandoned
	}
	return w.stream.Write(data)
}
