package streaming

import (
	"bufio"
	"fmt"
	"net"
	"net/http"
	"slices"

	"golang.org/x/net/websocket"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/cri-streaming/pkg/streaming/portforward"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"
	"k8s.io/streaming/pkg/httpstream/wsstream"
)

func servePortForward(runtime Runtime, client *client, request *http.Request, forward *runtimeapi.PortForwardRequest) {
	tunnelled := wsstream.IsWebSocketRequestWithTunnelingProtocol(request)
	connections := &forwarder{client: client, runtime: runtime, spdy: tunnelled || !wsstream.IsWebSocketRequest(request)}
	serve := func(w http.ResponseWriter, request *http.Request) {
		portforward.ServePortForward(w, request, connections, forward.GetPodSandboxId(), "",
			&portforward.V4Options{Ports: forward.GetPort()}, noIdleTimeout, openTimeout, portforward.SupportedProtocols)
	}
	if !tunnelled {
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
