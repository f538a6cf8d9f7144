// Package streaming serves exec, attach and port-forward to the clients that CRI hands a URL.
//
// k8s.io/cri-streaming speaks port-forward and the older exec protocols. This package adds what its
// server lacks: WebSocket v5, port-forward tunnelled through WebSocket, and a connection that
// notices a departed client and does not lose its last bytes.
package streaming

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/go-logr/logr/funcr"
	"github.com/sirupsen/logrus"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/cri-streaming/pkg/streaming/remotecommand"
	"k8s.io/klog/v2"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

const (
	// requestTimeout bounds the request of a client that has shown no token yet.
	requestTimeout = 30 * time.Second
	// openTimeout bounds the opening of streams. It outlasts the client's own limit, so the client decides.
	openTimeout = 5 * time.Minute
	// noIdleTimeout turns off the library's idle timeout, which ends a session as if it had succeeded. clientConn has its own.
	noIdleTimeout = 0
)

var errShutdown = errors.New("criserver is shutting down")

// Runtime does the work behind the streams. Each method returns once its context ends.
type Runtime interface {
	Exec(ctx context.Context, containerID string, command []string, streams backend.Streams) (int, error)
	Attach(ctx context.Context, containerID string, streams backend.Streams) error
	Dial(ctx context.Context, podID string, port int32) (net.Conn, error)
}

// Server hands out one-use URLs and serves them.
type Server struct {
	listener net.Listener
	http     *http.Server
	host     string
	tokens   tokens

	ctx      context.Context
	shutdown context.CancelCauseFunc
	// admitting makes sure that no session is added to sessions once Close has begun to wait for them.
	admitting sync.Mutex
	sessions  sync.WaitGroup
}

// The libraries log through klog, in its own format, and mostly of clients that went away.
var redirectKlog = sync.OnceFunc(func() {
	klog.SetLogger(funcr.New(func(_, line string) { logrus.Debug("streaming: ", line) }, funcr.Options{}))
})

// Listen binds host:port. With no port, or port 0, the kernel chooses one. The empty address is loopback.
func Listen(address string) (*Server, error) {
	if address == "" {
		address = "127.0.0.1"
	}
	if _, _, err := net.SplitHostPort(address); err != nil {
		address = net.JoinHostPort(strings.Trim(address, "[]"), "0")
	}
	listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("serve streams on --streaming-bind-addr: %w", err)
	}
	redirectKlog()
	s := &Server{listener: listener, host: listener.Addr().String(), http: &http.Server{ReadHeaderTimeout: requestTimeout, IdleTimeout: requestTimeout}}
	// kubelet and crictl run on this node, so loopback reaches a wildcard listener.
	if bound, ok := listener.Addr().(*net.TCPAddr); ok && bound.IP.IsUnspecified() {
		s.host = fmt.Sprintf("127.0.0.1:%d", bound.Port)
	}
	s.ctx, s.shutdown = context.WithCancelCause(context.Background())
	return s, nil
}

// Serve serves until Close, and then returns nil.
func (s *Server) Serve(runtime Runtime) error {
	s.http.Handler = http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) { s.handle(runtime, w, request) })
	if err := s.http.Serve(s.listener); s.ctx.Err() == nil {
		return fmt.Errorf("serve streams: %w", err)
	}
	return nil
}

// Close ends every session with an error that its client sees, and waits briefly for them.
func (s *Server) Close() error {
	s.admitting.Lock()
	s.shutdown(errShutdown)
	s.admitting.Unlock()
	err := s.http.Close()
	// The HTTP server knows the listener only once Serve has run.
	_ = s.listener.Close()

	ended := make(chan struct{})
	go func() {
		s.sessions.Wait()
		close(ended)
	}()
	select {
	case <-ended:
	case <-time.After(2 * closeGrace):
	}
	return err
}

func (s *Server) handle(runtime Runtime, w http.ResponseWriter, request *http.Request) {
	if request.Method != http.MethodGet && request.Method != http.MethodPost {
		w.Header().Set("Allow", "GET, POST")
		http.Error(w, "a stream is opened with GET or POST", http.StatusMethodNotAllowed)
		return
	}
	granted, found := s.tokens.redeem(request.URL.Path)
	if !found {
		http.Error(w, "this stream URL is unknown, used or expired", http.StatusNotFound)
		return
	}
	if !s.admit() {
		http.Error(w, errShutdown.Error(), http.StatusServiceUnavailable)
		return
	}
	defer s.sessions.Done()
	client := newClient(s.ctx, w)
	defer client.close()
	request = request.WithContext(client.ctx)
	switch granted := granted.(type) {
	case *runtimeapi.ExecRequest:
		serveCommand(client, request, optionsOf(granted), func(ctx context.Context, streams backend.Streams) (int, error) {
			return runtime.Exec(ctx, granted.GetContainerId(), granted.GetCmd(), streams)
		})
	case *runtimeapi.AttachRequest:
		serveCommand(client, request, optionsOf(granted), func(ctx context.Context, streams backend.Streams) (int, error) {
			return 0, runtime.Attach(ctx, granted.GetContainerId(), streams)
		})
	case *runtimeapi.PortForwardRequest:
		servePortForward(runtime, client, request, granted)
	}
}

func (s *Server) admit() bool {
	s.admitting.Lock()
	defer s.admitting.Unlock()
	if s.ctx.Err() != nil {
		return false
	}
	s.sessions.Add(1)
	return true
}

// GetExec returns the URL that runs the command.
func (s *Server) GetExec(request *runtimeapi.ExecRequest) (*runtimeapi.ExecResponse, error) {
	if err := validate(request); err != nil {
		return nil, err
	}
	if len(request.GetCmd()) == 0 {
		return nil, errclass.Invalid.Errorf("cmd is empty")
	}
	address, err := s.issue("exec", request)
	if err != nil {
		return nil, err
	}
	return &runtimeapi.ExecResponse{Url: address}, nil
}

// GetAttach returns the URL that joins the container's main process.
func (s *Server) GetAttach(request *runtimeapi.AttachRequest) (*runtimeapi.AttachResponse, error) {
	if err := validate(request); err != nil {
		return nil, err
	}
	address, err := s.issue("attach", request)
	if err != nil {
		return nil, err
	}
	return &runtimeapi.AttachResponse{Url: address}, nil
}

// GetPortForward returns the URL that forwards connections into the pod.
func (s *Server) GetPortForward(request *runtimeapi.PortForwardRequest) (*runtimeapi.PortForwardResponse, error) {
	if request.GetPodSandboxId() == "" {
		return nil, errclass.Invalid.Errorf("pod_sandbox_id is empty")
	}
	for i, port := range request.GetPort() {
		if port < 1 || port > 65535 {
			return nil, errclass.Invalid.Errorf("port[%d] %d is not from 1 to 65535", i, port)
		}
	}
	address, err := s.issue("portforward", request)
	if err != nil {
		return nil, err
	}
	return &runtimeapi.PortForwardResponse{Url: address}, nil
}

func (s *Server) issue(kind string, request proto.Message) (string, error) {
	path, err := s.tokens.issue(kind, request)
	return (&url.URL{Scheme: "http", Host: s.host, Path: path}).String(), err
}

// commandRequest is an ExecRequest or an AttachRequest.
type commandRequest interface {
	GetContainerId() string
	GetStdin() bool
	GetStdout() bool
	GetStderr() bool
	GetTty() bool
}

func optionsOf(request commandRequest) remotecommand.Options {
	return remotecommand.Options{Stdin: request.GetStdin(), Stdout: request.GetStdout(), Stderr: request.GetStderr(), TTY: request.GetTty()}
}

func validate(request commandRequest) error {
	switch options := optionsOf(request); {
	case request.GetContainerId() == "":
		return errclass.Invalid.Errorf("container_id is empty")
	case options.TTY && options.Stderr:
		return errclass.Invalid.Errorf("tty and stderr cannot both be set, because a terminal has one output")
	case !options.Stdin && !options.Stdout && !options.Stderr:
		return errclass.Invalid.Errorf("one of stdin, stdout and stderr must be set")
	}
	return nil
}
