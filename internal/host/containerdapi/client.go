// Package containerdapi is a client of a containerd, with the requests that need more care than
// containerd's own client gives them. The containerd backend does all its work through one, and the
// Docker backend uses one to reach the containerd under Docker.
package containerdapi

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
	"github.com/containerd/typeurl/v2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/shim"
	"github.com/criserver/criserver/internal/tracing"
)

// SnapshotterPlugin is the type of containerd's snapshotter plugins.
const SnapshotterPlugin = "io.containerd.snapshotter.v1"

// Address is one namespace of one containerd.
type Address struct{ Socket, Namespace string }

// Shim returns the shim that serves the tasks of a group.
func (a Address) Shim(group string) shim.Group {
	return shim.Group{DaemonSocket: a.Socket, Namespace: a.Namespace, Name: group}
}

// Scope puts a context in the namespace, unless it names another. A Client does so for each request,
// but some functions of containerd's library read the namespace before they make one.
func (a Address) Scope(ctx context.Context) context.Context {
	if _, named := namespaces.Namespace(ctx); named {
		return ctx
	}
	return namespaces.WithNamespace(ctx, a.Namespace)
}

// A Client dials when it is first used, and finds a restarted daemon by itself.
type Client struct {
	*client.Client
	Address
	Tasks   tasksapi.TasksClient
	Records containersapi.ContainersClient

	events  eventsapi.EventsClient
	observe backend.Observer
}

// New does not contact the daemon. observe may be nil.
func New(address Address, observe backend.Observer) (*Client, error) {
	// A fixed window spares both ends the pings that would measure a local socket.
	const window = 1 << 20
	c := &Client{Address: address, observe: observe}
	conn, err := grpc.NewClient("passthrough:///containerd",
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", address.Socket)
		}),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 200 * time.Millisecond},
			// A frozen daemon accepts a connection and says nothing. A timeout would report it as gone.
			MinConnectTimeout: 24 * time.Hour,
		}),
		grpc.WithInitialWindowSize(window),
		grpc.WithInitialConnWindowSize(window),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(defaults.DefaultMaxRecvMsgSize)),
		grpc.WithUnaryInterceptor(c.interceptCall),
		grpc.WithStreamInterceptor(c.interceptStream),
	)
	if err != nil {
		return nil, fmt.Errorf("make a containerd client: %w", err)
	}
	if c.Client, err = client.NewWithConn(conn); err != nil {
		return nil, errors.Join(fmt.Errorf("make a containerd client: %w", err), conn.Close())
	}
	c.Tasks, c.Records, c.events = tasksapi.NewTasksClient(conn), containersapi.NewContainersClient(conn), eventsapi.NewEventsClient(conn)
	return c, nil
}

func (c *Client) interceptCall(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	began, operation := time.Now(), method[strings.LastIndexByte(method, '.')+1:]
	endSpan := tracing.Span(ctx, "containerd "+operation)
	err := invoke(c.Scope(ctx), method, request, reply, conn, options...)
	if deadline, limited := ctx.Deadline(); err != nil && limited && time.Until(deadline) < 10*time.Millisecond {
		// The daemon's or the shim's copy of the deadline passed just before ours. They word that in
		// many ways, so wait for our own and report that.
		<-ctx.Done()
		err = status.FromContextError(ctx.Err()).Err()
	}
	endSpan(err)
	// A wait lasts as long as a process, which says nothing about the daemon's speed.
	if c.observe != nil && operation != "Tasks/Wait" {
		c.observe(operation, time.Since(began), err)
	}
	return err
}

func (c *Client) interceptStream(ctx context.Context, stream *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	return open(c.Scope(ctx), stream, conn, method, options...)
}

// Events is a subscription. containerd does not confirm one, and replays no event from before it.
type Events struct {
	stream eventsapi.Events_SubscribeClient
}

// SubscribeTo asks for the namespace's events on some topics, until ctx ends.
func (c *Client) SubscribeTo(ctx context.Context, topics []string, options ...grpc.CallOption) (Events, error) {
	var request eventsapi.SubscribeRequest
	for _, topic := range topics {
		request.Filters = append(request.Filters, fmt.Sprintf("namespace==%q,topic==%q", c.Namespace, topic))
	}
	stream, err := c.events.Subscribe(ctx, &request, options...)
	return Events{stream}, Failure("subscribe to containerd's events", err)
}

// Each hands over each event, as a type of containerd's api/events, and returns why the subscription ended.
func (e Events) Each(handle func(event any)) error {
	for {
		envelope, err := e.stream.Recv()
		if err != nil {
			return Failure("follow containerd's events", err)
		}
		if event, err := typeurl.UnmarshalAny(envelope.GetEvent()); err == nil {
			handle(event)
		}
	}
}
