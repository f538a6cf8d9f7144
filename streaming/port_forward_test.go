package streaming

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/websocket"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/transport/spdy"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/streaming/pkg/httpstream"
)

func forwardURL(t *testing.T, ports ...int32) string {
	response, err := serve(t, nil).GetPortForward(&runtimeapi.PortForwardRequest{PodSandboxId: "p", Port: ports})
	require.NoError(t, err)
	return response.GetUrl()
}

func (p protocol) dialForward(t *testing.T) httpstream.Connection {
	address, err := url.Parse(forwardURL(t))
	require.NoError(t, err)
	transport, upgrader, err := spdy.RoundTripperFor(&rest.Config{})
	require.NoError(t, err)
	dialer := spdy.NewDialerForStreaming(upgrader, &http.Client{Transport: transport}, http.MethodPost, address)
	if p.webSocket {
		dialer, err = portforward.NewSPDYOverWebsocketDialerForStreaming(address, &rest.Config{})
		require.NoError(t, err)
	}
	conn, _, err := dialer.Dial(portforward.PortForwardProtocolV1Name)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// openForward opens one connection's streams as kubectl does. fault gets the server's last word on it.
func openForward(t *testing.T, conn httpstream.Connection, port int) (data httpstream.Stream, fault <-chan string) {
	open := func(kind string) httpstream.Stream {
		stream, err := conn.CreateStream(http.Header{"Streamtype": {kind}, "Port": {strconv.Itoa(port)}, "Requestid": {strconv.Itoa(port)}})
		require.NoError(t, err)
		return stream
	}
	errorStream, said := open("error"), make(chan string, 1)
	go func() { said <- readAll(errorStream) }()
	return open("data"), said
}

func readAll(reader io.Reader) string {
	text, _ := io.ReadAll(reader)
	return string(text)
}

func TestPortForwardHalfClose(t *testing.T) {
	eachOf(t, currentProtocols, func(t *testing.T, p protocol) {
		conn := p.dialForward(t)

		data, fault := openForward(t, conn, listen(t, func(pod *net.TCPConn) { _, _ = io.WriteString(pod, strings.ToUpper(readAll(pod))) }))
		_, err := io.WriteString(data, "client first")
		require.NoError(t, err)
		require.NoError(t, data.Close())
		assert.Equal(t, "CLIENT FIRST", readAll(data))
		assert.Empty(t, await(t, fault, "the end"))

		heard := make(chan string, 1)
		data, fault = openForward(t, conn, listen(t, func(pod *net.TCPConn) {
			_, _ = io.WriteString(pod, "pod first")
			_ = pod.CloseWrite()
			heard <- readAll(pod)
		}))
		assert.Equal(t, "pod first", readAll(data))
		assert.Empty(t, await(t, fault, "the end, which an older kubectl awaits with its side open"))
		_, err = io.WriteString(data, "still listening")
		require.NoError(t, err)
		require.NoError(t, data.Close())
		assert.Equal(t, "still listening", await(t, heard, "the pod"))
	})
}

func TestPortForwardEndsABrokenConnectionWithoutAnError(t *testing.T) {
	eachOf(t, currentProtocols, func(t *testing.T, p protocol) {
		data, fault := openForward(t, p.dialForward(t), listen(t, answerAndReset))
		_, err := io.WriteString(data, "x")
		require.NoError(t, err)
		assert.Equal(t, "answer", readAll(data))
		assert.Empty(t, await(t, fault, "the end"), "kubectl would end the session")
	})
}

func answerAndReset(pod *net.TCPConn) {
	_, _ = pod.Read(make([]byte, 1))
	_, _ = io.WriteString(pod, "answer")
	_ = pod.SetLinger(0)
}

func TestPortForwardChannelsEndApart(t *testing.T) {
	broken := listen(t, answerAndReset)
	echo := listen(t, func(pod *net.TCPConn) { _, _ = io.CopyN(pod, pod, 5) })
	conn, err := websocket.Dial(strings.Replace(forwardURL(t, int32(broken), int32(echo)), "http", "ws", 1), "v4.channel.k8s.io", "http://localhost")
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()
	require.NoError(t, websocket.Message.Send(conn, []byte("\x00x")))
	for message := ""; !strings.HasPrefix(message, "\x01") || !strings.Contains(message, "connection reset"); {
		require.NoError(t, websocket.Message.Receive(conn, &message))
	}
	require.NoError(t, websocket.Message.Send(conn, []byte("\x00unread")))
	require.NoError(t, websocket.Message.Send(conn, []byte("\x02hello")))
	assert.Equal(t, "\x02hello", readAll(conn))
}

func TestPortForwardLetsGoOfThePod(t *testing.T) {
	eachOf(t, currentProtocols, func(t *testing.T, p protocol) {
		conn, released := p.dialForward(t), make(chan struct{}, 2)
		endless := func(pod *net.TCPConn) {
			_, _ = io.Copy(slowWriter{pod}, noise())
			released <- struct{}{}
		}
		data, fault := openForward(t, conn, listen(t, endless))
		_, err := io.CopyN(io.Discard, data, 1<<16)
		require.NoError(t, err)
		require.NoError(t, data.Reset())
		await(t, released, "the release after a reset")
		assert.Empty(t, await(t, fault, "the end"))

		data, _ = openForward(t, conn, listen(t, endless))
		_, err = io.CopyN(io.Discard, data, 1<<16)
		require.NoError(t, err)
		require.NoError(t, conn.Close())
		await(t, released, "the release after a disconnect")
	})
}

func TestPortForwardOverWebSocketChannels(t *testing.T) {
	port := listen(t, func(pod *net.TCPConn) { _, _ = io.WriteString(pod, "greeting") })
	conn, err := websocket.Dial(strings.Replace(forwardURL(t, int32(port)), "http", "ws", 1), "v4.channel.k8s.io", "http://localhost")
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()
	number := string([]byte{byte(port), byte(port >> 8)})
	assert.Equal(t, fmt.Sprintf("\x00%s\x01%[1]s\x00greeting", number), readAll(conn))
}
