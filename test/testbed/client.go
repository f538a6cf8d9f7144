package testbed

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// maxMessage is kubelet's limit on a reply.
const maxMessage = 16 << 20

// Client is one test's connection to a CRI server.
type Client struct {
	Runtime runtimeapi.RuntimeServiceClient
	Images  runtimeapi.ImageServiceClient
	// Socket is the path of the server's socket.
	Socket string

	t testing.TB
}

// Connect returns a client of any CRI socket on the node, such as a peer's.
func (n *Node) Connect(socket string) *Client {
	n.t.Helper()
	conn, err := dial(socket)
	require.NoError(n.t, err)
	n.t.Cleanup(func() { assert.NoError(n.t, conn.Close()) })
	return newClient(n.t, socket, conn)
}

func newClient(t testing.TB, socket string, conn *grpc.ClientConn) *Client {
	return &Client{
		Runtime: runtimeapi.NewRuntimeServiceClient(conn),
		Images:  runtimeapi.NewImageServiceClient(conn),
		Socket:  socket,
		t:       t,
	}
}

func dial(socket string) (*grpc.ClientConn, error) {
	const retry = 20 * time.Millisecond
	return grpc.NewClient("unix://"+socket,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessage)),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: retry, Multiplier: 1, MaxDelay: retry},
			MinConnectTimeout: Patience,
		}),
	)
}

// patientContext is not the test's context, which has ended by the time that clean-ups run.
func patientContext() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), Patience)
}

type rpc[Request, Response any] func(context.Context, Request, ...grpc.CallOption) (Response, error)

func call[Request, Response any](method rpc[Request, Response], request Request) (Response, error) {
	ctx, cancel := patientContext()
	defer cancel()
	return method(ctx, request)
}

func mustCall[Request, Response any](t testing.TB, method rpc[Request, Response], request Request) Response {
	t.Helper()
	response, err := call(method, request)
	require.NoError(t, err, "%T", request)
	return response
}

// callWhenAvailable waits for a server that is still finding its daemon.
func callWhenAvailable[Request, Response any](method rpc[Request, Response], request Request) error {
	return poll(func() error {
		_, err := call(method, request)
		// containerd's plugin gives no such code while it starts.
		if err != nil && status.Code(err) != codes.Unavailable && !IsBuiltin() {
			return finalError{err}
		}
		return err
	})
}

// WaitReady waits until Status reports RuntimeReady.
func (c *Client) WaitReady() {
	c.t.Helper()
	Eventually(c.t, "RuntimeReady", func() error { return runtimeReady(c.Runtime) })
}

func runtimeReady(runtime runtimeapi.RuntimeServiceClient) error {
	response, err := call(runtime.Status, &runtimeapi.StatusRequest{})
	if err != nil {
		return err
	}
	for _, condition := range response.GetStatus().GetConditions() {
		if condition.GetType() == runtimeapi.RuntimeReady && condition.GetStatus() {
			return nil
		}
	}
	return fmt.Errorf("the runtime is not ready: %v", response.GetStatus())
}

// Pull pulls an image unless it is present, and returns its ID.
func (c *Client) Pull(ref string) string {
	c.t.Helper()
	image := &runtimeapi.ImageSpec{Image: ref}
	if present := mustCall(c.t, c.Images.ImageStatus, &runtimeapi.ImageStatusRequest{Image: image}).GetImage(); present != nil {
		return present.GetId()
	}
	return mustCall(c.t, c.Images.PullImage, &runtimeapi.PullImageRequest{Image: image}).GetImageRef()
}
