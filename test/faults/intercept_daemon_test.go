package faults

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/criserver/criserver/test/testbed"
)

var (
	apiPrefix = regexp.MustCompile(`^/v[0-9.]+`)
	daemonID  = regexp.MustCompile(`[0-9a-f]{64}`)
	// errDaemonDead, from a hook, closes Docker's connection with no answer. A call to containerd gets
	// the code that gRPC gives a broken connection.
	errDaemonDead = status.Error(codes.Unavailable, "the daemon is dead")
)

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(request *http.Request) (*http.Response, error) { return f(request) }

func (i *interceptor) proxyDocker(listener net.Listener) {
	daemon := &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", testbed.DockerSocket)
	}}
	proxy := &httputil.ReverseProxy{
		Rewrite:       func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = "http", "docker" },
		Transport:     roundTripper(func(r *http.Request) (*http.Response, error) { return i.relayHTTP(daemon, r) }),
		FlushInterval: -1,
		ErrorLog:      log.New(io.Discard, "", 0),
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			if errors.Is(err, errDaemonDead) {
				panic(http.ErrAbortHandler)
			}
			http.Error(w, err.Error(), http.StatusInternalServerError)
		},
	}
	server := &http.Server{Handler: proxy, ReadHeaderTimeout: time.Minute}
	go func() { _ = server.Serve(listener) }()
	i.n.t.Cleanup(func() {
		_ = server.Close()
		daemon.CloseIdleConnections()
	})
}

func (i *interceptor) relayHTTP(daemon http.RoundTripper, request *http.Request) (*http.Response, error) {
	path := apiPrefix.ReplaceAllString(request.URL.Path, "")
	if path == "/events" && !request.URL.Query().Has("until") {
		request = request.WithContext(i.subscription(request.Context()))
	}
	if !strings.HasPrefix(path, "/containers/") || path == "/containers/json" || strings.HasSuffix(path, "/wait") {
		return daemon.RoundTrip(request)
	}
	s := step{Name: request.Method + " " + daemonID.ReplaceAllString(path, "ID"), Text: request.URL.String()}
	request = request.Clone(context.WithoutCancel(request.Context()))
	if request.Body != nil {
		body, err := io.ReadAll(request.Body)
		if err != nil {
			return nil, err
		}
		request.Body, s.Text = io.NopCloser(bytes.NewReader(body)), s.Text+string(body)
	}
	if err := i.pass(s); err != nil {
		return nil, err
	}
	response, err := daemon.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	s.Done = true
	if err := i.pass(s); err != nil {
		return nil, errors.Join(err, response.Body.Close())
	}
	return response, nil
}

// proxyContainerd decodes no message: an empty one keeps every field that it does not know.
func (i *interceptor) proxyContainerd(listener net.Listener) {
	const maxMessage = 64 << 20
	daemon, err := grpc.NewClient("unix://"+testbed.ContainerdSocket,
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessage)))
	require.NoError(i.n.t, err)
	server := grpc.NewServer(grpc.MaxRecvMsgSize(maxMessage), grpc.UnknownServiceHandler(func(_ any, caller grpc.ServerStream) error {
		method, _ := grpc.MethodFromServerStream(caller)
		headers, _ := metadata.FromIncomingContext(caller.Context())
		ctx := metadata.NewOutgoingContext(caller.Context(), headers)
		name := method[strings.LastIndexByte(method, '.')+1:]
		service, verb, _ := strings.Cut(name, "/")
		if name == "Events/Subscribe" {
			ctx = i.subscription(ctx)
		}
		if !slices.Contains([]string{"Containers", "Tasks", "Snapshots", "Leases"}, service) || verb == "Wait" || strings.HasPrefix(verb, "List") {
			return relayStream(ctx, daemon, method, caller)
		}
		return i.relayCall(ctx, daemon, method, name, caller)
	}))
	go func() { _ = server.Serve(listener) }()
	i.n.t.Cleanup(func() {
		server.Stop()
		_ = daemon.Close()
	})
}

func (i *interceptor) relayCall(ctx context.Context, daemon *grpc.ClientConn, method, name string, caller grpc.ServerStream) error {
	var request, reply emptypb.Empty
	if err := caller.RecvMsg(&request); err != nil {
		return err
	}
	s := step{Name: name, Text: string(request.ProtoReflect().GetUnknown())}
	if err := i.pass(s); err != nil {
		return err
	}
	refusal := daemon.Invoke(context.WithoutCancel(ctx), method, &request, &reply)
	s.Done = true
	if err := i.pass(s); err != nil {
		return err
	}
	if refusal != nil {
		return refusal
	}
	return caller.SendMsg(&reply)
}

func relayStream(ctx context.Context, daemon *grpc.ClientConn, method string, caller grpc.ServerStream) error {
	onward, err := daemon.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	if err != nil {
		return err
	}
	go func() {
		_ = copyMessages(onward.SendMsg, caller.RecvMsg) // The other direction reports any failure.
		_ = onward.CloseSend()
	}()
	return copyMessages(caller.SendMsg, onward.RecvMsg)
}

func copyMessages(send, receive func(any) error) error {
	for {
		var message emptypb.Empty
		if err := receive(&message); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := send(&message); err != nil {
			return err
		}
	}
}
