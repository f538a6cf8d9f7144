package streaming

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/transport/spdy"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

const patience = time.Minute

// fakeRuntime runs one function for every exec and attach, and takes loopback for the pod's network.
type fakeRuntime command

func (f fakeRuntime) Exec(ctx context.Context, _ string, _ []string, streams backend.Streams) (int, error) {
	return f(ctx, streams)
}

func (f fakeRuntime) Attach(ctx context.Context, _ string, streams backend.Streams) error {
	_, err := f(ctx, streams)
	return err
}

func (fakeRuntime) Dial(_ context.Context, _ string, port int32) (net.Conn, error) {
	return net.DialTCP("tcp", nil, &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: int(port)})
}

func serve(t *testing.T, runtime fakeRuntime) *Server {
	server, err := Listen("")
	require.NoError(t, err)
	served := make(chan error, 1)
	go func() { served <- server.Serve(runtime) }()
	t.Cleanup(func() {
		assert.NoError(t, server.Close())
		assert.NoError(t, <-served)
	})
	return server
}

// A protocol is a transport and the one version that the client offers on it.
type protocol struct {
	webSocket bool
	version   string
}

var (
	currentProtocols = map[string]protocol{"SPDY": {false, "v4.channel.k8s.io"}, "WebSocket": {true, "v5.channel.k8s.io"}}
	olderProtocols   = map[string]protocol{"SPDY v3": {false, "v3.channel.k8s.io"}, "WebSocket v4": {true, "v4.channel.k8s.io"}}
)

func eachOf(t *testing.T, protocols map[string]protocol, test func(*testing.T, protocol)) {
	for name, p := range protocols {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, p)
		})
	}
}

func execURL(t *testing.T, server *Server, options remotecommand.StreamOptions) string {
	response, err := server.GetExec(&runtimeapi.ExecRequest{
		ContainerId: "c", Cmd: []string{"sh"},
		Stdin: options.Stdin != nil, Stdout: options.Stdout != nil, Stderr: options.Stderr != nil, Tty: options.Tty,
	})
	require.NoError(t, err)
	return response.GetUrl()
}

func (p protocol) stream(ctx context.Context, address string, options remotecommand.StreamOptions) error {
	ctx, cancel := context.WithTimeout(ctx, 3*patience)
	defer cancel()
	executor, err := p.executor(address)
	if err != nil {
		return err
	}
	return executor.StreamWithContext(ctx, options)
}

func (p protocol) executor(address string) (remotecommand.Executor, error) {
	if p.webSocket {
		return remotecommand.NewWebSocketExecutorForProtocols(&rest.Config{}, http.MethodGet, address, p.version)
	}
	parsed, err := url.Parse(address)
	if err != nil {
		return nil, err
	}
	transport, upgrader, err := spdy.RoundTripperFor(&rest.Config{})
	if err != nil {
		return nil, err
	}
	return remotecommand.NewSPDYExecutorForProtocols(transport, upgrader, http.MethodPost, parsed, p.version)
}

// relay stands between client and server, as kubelet does. cut drops the connection with no farewell.
func relay(t *testing.T, address string) (relayed string, cut func()) {
	target, err := url.Parse(address)
	require.NoError(t, err)
	ctx, cut := context.WithCancel(t.Context())
	serverHost := target.Host
	port := listen(t, func(client *net.TCPConn) {
		server, err := new(net.Dialer).DialContext(ctx, "tcp", serverHost)
		if assert.NoError(t, err) {
			go func() { _, _ = io.Copy(struct{ io.Writer }{server}, struct{ io.Reader }{client}) }()
			go func() { _, _ = io.Copy(struct{ io.Writer }{client}, struct{ io.Reader }{server}) }()
			<-ctx.Done()
			_ = server.Close()
		}
	})
	target.Host = fmt.Sprint("127.0.0.1:", port)
	return target.String(), cut
}

// listen serves each connection to a new loopback port, and then closes it.
func listen(t *testing.T, handle func(*net.TCPConn)) int {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.AcceptTCP()
			if err != nil {
				return
			}
			go func() {
				handle(conn)
				_ = conn.Close()
			}()
		}
	}()
	return int(netip.MustParseAddrPort(listener.Addr().String()).Port())
}

func await[T any](t *testing.T, results <-chan T, what string) (result T) {
	t.Helper()
	select {
	case result = <-results:
	case <-time.After(patience):
		require.FailNow(t, "still waiting for "+what)
	}
	return result
}
