package docker

import (
	"context"
	"os"
	"strings"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"
	"github.com/sirupsen/logrus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const (
	usualNamespace = "moby"
	underlayRetry  = 250 * time.Millisecond
)

// underlay is the containerd under Docker. It knows what the Engine API does not say, and what a
// killed dockerd forgets. Pods work without it.
type underlay struct {
	underlayAddress
	conn *grpc.ClientConn
	stop context.CancelFunc
}

type underlayAddress struct{ socket, namespace string }

// findUnderlay looks where dockerd does if the daemon is too old to say. A wrong guess does no harm,
// since everything goes by the IDs of our own containers.
func (d *daemon) findUnderlay() (underlayAddress, bool) {
	if told := d.info.Containerd; told != nil && told.Address != "" {
		return underlayAddress{strings.TrimPrefix(told.Address, "unix://"), told.Namespaces.Containers}, true
	}
	for _, socket := range []string{"/run/docker/containerd/containerd.sock", "/run/containerd/containerd.sock"} {
		if _, err := os.Stat(socket); err == nil {
			return underlayAddress{socket, usualNamespace}, true
		}
	}
	return underlayAddress{}, false
}

// joinUnderlay keeps the connection that there is, if it can: events are not replayed.
func (b *Backend) joinUnderlay(d *daemon) *underlay {
	address, found := d.findUnderlay()
	if !found {
		return nil
	}
	if u := b.underlay.Load(); u != nil && u.underlayAddress == address {
		return u
	}
	conn, err := grpc.NewClient("unix://"+address.socket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: underlayRetry, Multiplier: 1, MaxDelay: underlayRetry},
			MinConnectTimeout: time.Minute,
		}))
	if err != nil {
		logrus.WithError(err).Warnf("Cannot use Docker's containerd at %s", address.socket)
		return nil
	}
	ctx, stop := context.WithCancel(context.Background())
	u := &underlay{underlayAddress: address, conn: conn, stop: stop}
	go u.followTasks(ctx, &b.containers)
	_ = b.underlay.Swap(u).close()
	return u
}

func (u *underlay) close() error {
	if u == nil {
		return nil
	}
	u.stop()
	return u.conn.Close()
}

// scope puts a request in Docker's namespace. It sets no deadline: Docker's own calls wait for this containerd too.
func (u *underlay) scope(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "containerd-namespace", u.namespace)
}

// process describes one of a container's execs, or its main process if execID is empty.
func (u *underlay) process(ctx context.Context, id, execID string) (*task.Process, error) {
	reply, err := tasks.NewTasksClient(u.conn).Get(u.scope(ctx), &tasks.GetRequest{ContainerID: id, ExecID: execID})
	return reply.GetProcess(), err
}

func absent(err error) bool { return status.Code(err) == codes.NotFound }

func unlessAbsent(err error) error {
	if absent(err) {
		return nil
	}
	return err
}
