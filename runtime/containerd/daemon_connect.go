package containerd

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	eventsapi "github.com/containerd/containerd/api/services/events/v1"
	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// A connection is the client of the daemon, and what the latest Connect learned.
type connection struct {
	*client.Client
	tasks   tasksapi.TasksClient
	records containersapi.ContainersClient
	events  eventsapi.EventsClient
	// criPlugin is set while containerd's own CRI plugin runs.
	criPlugin bool
	// probed is what each handler can do, by its name.
	probed map[string]backend.Handler
}

// Connect implements backend.Daemon. Every connection shares one gRPC client, which finds a restarted
// daemon by itself. Replacing it would cut the calls and streams that are under way.
func (b *Backend) Connect(ctx context.Context) (*backend.Facts, error) {
	daemon := *b.client
	facts, err := b.probe(ctx, &daemon)
	if err != nil {
		return nil, err
	}
	b.current.Store(&daemon)
	return facts, nil
}

// Ping implements backend.Daemon.
func (b *Backend) Ping(ctx context.Context) error {
	daemon, err := b.daemon()
	if err != nil {
		return err
	}
	_, err = daemon.Version(ctx)
	return failure("ask containerd for its version", err)
}

func (b *Backend) daemon() (*connection, error) {
	if daemon := b.current.Load(); daemon != nil {
		return daemon, nil
	}
	return nil, errclass.Unavailable.Errorf("not connected to containerd at %s", b.socket)
}

func (b *Backend) dial() (*connection, error) {
	// A fixed window spares both ends the pings that would measure a local socket.
	const window = 1 << 20
	conn, err := grpc.NewClient("passthrough:///containerd",
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", b.socket)
		}),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 200 * time.Millisecond},
			// A frozen daemon takes a connection and says nothing, which must not read as a daemon that is gone.
			MinConnectTimeout: 24 * time.Hour,
		}),
		grpc.WithInitialWindowSize(window),
		grpc.WithInitialConnWindowSize(window),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(defaults.DefaultMaxRecvMsgSize)),
		grpc.WithUnaryInterceptor(b.interceptCall),
		grpc.WithStreamInterceptor(b.interceptStream),
	)
	if err != nil {
		return nil, fmt.Errorf("make a containerd client: %w", err)
	}
	wrapped, err := client.NewWithConn(conn)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("make a containerd client: %w", err), conn.Close())
	}
	return &connection{
		Client:  wrapped,
		tasks:   tasksapi.NewTasksClient(conn),
		records: containersapi.NewContainersClient(conn),
		events:  eventsapi.NewEventsClient(conn),
	}, nil
}

// scope puts a request in our containerd namespace, unless it names another.
func (b *Backend) scope(ctx context.Context) context.Context {
	if _, named := namespaces.Namespace(ctx); named {
		return ctx
	}
	return namespaces.WithNamespace(ctx, b.options.Namespace)
}

func (b *Backend) interceptCall(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	began := time.Now()
	err := invoke(b.scope(ctx), method, request, reply, conn, options...)
	if deadline, limited := ctx.Deadline(); err != nil && limited && time.Until(deadline) < 10*time.Millisecond {
		// The daemon's or the shim's copy of the deadline passed first, and they word that in many ways.
		<-ctx.Done()
		err = status.FromContextError(ctx.Err()).Err()
	}
	// A wait lasts as long as a process, which says nothing about the daemon.
	if operation := method[strings.LastIndexByte(method, '.')+1:]; b.options.Observe != nil && operation != "Tasks/Wait" {
		b.options.Observe(operation, time.Since(began), err)
	}
	return err
}

func (b *Backend) interceptStream(ctx context.Context, stream *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	return open(b.scope(ctx), stream, conn, method, options...)
}

// failure says what was being done when the daemon returned err, and gives the error its class.
func failure(doing string, err error) error {
	if err == nil {
		return nil
	}
	code := daemonCode(err)
	if reply, direct := err.(interface{ GRPCStatus() *status.Status }); direct {
		err = errors.New(reply.GRPCStatus().Message())
	}
	return errclass.Class(code).Errorf("%s: %w", doing, err)
}

// daemonCode reads the class of an error from a raw service or from containerd's client library.
func daemonCode(err error) codes.Code {
	code := errclass.Code(err)
	switch {
	case code == codes.Canceled && strings.Contains(err.Error(), "client connection is closing"):
		return codes.Unavailable
	case code != codes.Unknown:
		return code
	case errdefs.IsUnavailable(err):
		return codes.Unavailable
	case errdefs.IsNotFound(err):
		return codes.NotFound
	case errdefs.IsAlreadyExists(err):
		return codes.AlreadyExists
	case errdefs.IsInvalidArgument(err):
		return codes.InvalidArgument
	case errdefs.IsNotImplemented(err):
		return codes.Unimplemented
	case strings.Contains(err.Error(), "no space left on device"):
		return codes.ResourceExhausted
	}
	return code
}

func absent(err error) bool { return daemonCode(err) == codes.NotFound }

func unlessAbsent(err error) error {
	if absent(err) {
		return nil
	}
	return err
}
