package streaming

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strings"

	"k8s.io/cri-streaming/pkg/streaming/remotecommand"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"
	"k8s.io/streaming/pkg/httpstream/wsstream"

	"github.com/criserver/criserver/internal/backend"
)

// openWebSocket speaks v5, which is v4 with a message that closes stdin.
func openWebSocket(client *client, request *http.Request, options remotecommand.Options) (*channels, error) {
	ifAsked := func(asked bool, kind wsstream.ChannelType) wsstream.ChannelType {
		if asked {
			return kind
		}
		return wsstream.IgnoreChannel
	}
	conn := wsstream.NewConn(map[string]wsstream.ChannelProtocolConfig{remotecommand.StreamProtocolV5Name: {
		Binary: true,
		Channels: []wsstream.ChannelType{
			ifAsked(options.Stdin, wsstream.ReadChannel),
			wsstream.WriteChannel,
			wsstream.WriteChannel,
			wsstream.WriteChannel,
			ifAsked(options.TTY, wsstream.ReadChannel),
		},
	}})
	_, all, err := conn.Open(client, request)
	if err != nil {
		return nil, err
	}
	streams := onlyRequested(options, backend.Streams{Stdin: all[0], Stdout: all[1], Stderr: all[2]})
	open := &channels{stdin: streams.Stdin, stdout: streams.Stdout, stderr: streams.Stderr, status: all[3], conn: conn}
	if options.TTY {
		open.resize = all[4]
	}
	// Clients take the first message as the sign that the session is up. The library's server sends
	// the same one (remotecommand/websocket.go in k8s.io/cri-streaming).
	open.sendEmpty()
	return open, nil
}

func offersSPDYv4(request *http.Request) bool {
	offered := strings.Split(strings.Join(request.Header.Values(httpstream.HeaderProtocolVersion), ","), ",")
	return !wsstream.IsWebSocketRequest(request) &&
		slices.ContainsFunc(offered, func(name string) bool { return strings.TrimSpace(name) == remotecommand.StreamProtocolV4Name })
}

// openSPDY speaks v4, in which the client opens one stream for each channel.
func openSPDY(client *client, request *http.Request, options remotecommand.Options) (*channels, error) {
	if _, err := httpstream.Handshake(request, client, []string{remotecommand.StreamProtocolV4Name}); err != nil {
		return nil, err
	}
	type arrival struct {
		stream  httpstream.Stream
		replied <-chan struct{}
	}
	wanted := map[string]bool{
		remotecommand.StreamTypeError:  true,
		remotecommand.StreamTypeStdin:  options.Stdin,
		remotecommand.StreamTypeStdout: options.Stdout,
		remotecommand.StreamTypeStderr: options.Stderr,
		remotecommand.StreamTypeResize: options.TTY,
	}
	missing := maps.Clone(wanted)
	maps.DeleteFunc(missing, func(_ string, asked bool) bool { return !asked })
	arrivals := make(chan arrival, len(missing))
	conn := spdy.NewResponseUpgrader().UpgradeResponse(client, request, func(stream httpstream.Stream, replied <-chan struct{}) error {
		if !wanted[stream.Headers().Get(remotecommand.StreamType)] {
			// Some clients open streams that their request did not ask for. An unread one would block the rest.
			go discard(stream)
			return nil
		}
		select {
		case arrivals <- arrival{stream, replied}:
			return nil
		default:
			return errors.New("the command has all its streams")
		}
	})
	if conn == nil {
		return nil, errors.New("the request is no SPDY upgrade")
	}
	go func() {
		<-conn.CloseChan()
		client.end(errClientGone)
	}()

	opened := map[string]httpstream.Stream{}
	ctx, cancel := context.WithTimeout(client.ctx, openTimeout)
	defer cancel()
	for len(missing) > 0 {
		select {
		case next := <-arrivals:
			kind := next.stream.Headers().Get(remotecommand.StreamType)
			opened[kind] = next.stream
			delete(missing, kind)
			<-next.replied
		case <-ctx.Done():
			return nil, errors.Join(context.Cause(ctx), conn.Close())
		}
	}
	open := &channels{
		stdin:  opened[remotecommand.StreamTypeStdin],
		stdout: opened[remotecommand.StreamTypeStdout],
		stderr: opened[remotecommand.StreamTypeStderr],
		resize: opened[remotecommand.StreamTypeResize],
		status: opened[remotecommand.StreamTypeError],
		conn:   conn,
	}
	// A SPDY client takes an empty status stream for success, even if the connection broke (watchErrorStream in
	// client-go's tools/remotecommand). After a space, it reports an error unless the whole JSON status follows.
	_, _ = open.status.Write([]byte(" "))
	return open, nil
}
