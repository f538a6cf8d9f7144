package docker

import (
	"context"
	"encoding/json"
	"os"
	"strings"
	"time"

	taskevents "github.com/containerd/containerd/api/events"
	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	"github.com/containerd/containerd/v2/plugins"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"
	"google.golang.org/grpc"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/containerdapi"
	"github.com/criserver/criserver/internal/host/poll"
)

const usualNamespace = "moby"

var containerdPace = poll.Every(250 * time.Millisecond)

// findContainerd looks where dockerd does if that is too old to say, which is before Docker 27. A wrong
// guess does no harm, since everything goes by the IDs of our own containers.
func (d *daemon) findContainerd() (containerdapi.Address, bool) {
	if told := d.info.Containerd; told != nil && told.Address != "" {
		return containerdapi.Address{Socket: strings.TrimPrefix(told.Address, "unix://"), Namespace: told.Namespaces.Containers}, true
	}
	for _, socket := range []string{"/run/docker/containerd/containerd.sock", "/run/containerd/containerd.sock"} {
		if _, err := os.Stat(socket); err == nil {
			return containerdapi.Address{Socket: socket, Namespace: usualNamespace}, true
		}
	}
	return containerdapi.Address{}, false
}

// connectContainerd returns a client of Docker's containerd and its image records, or nil. It keeps the earlier
// ones if the address is the same, because containerd would not replay the events that a new one had missed.
func (b *Backend) connectContainerd(d *daemon) (*containerdapi.Client, *imageRecords) {
	address, found := d.findContainerd()
	if !found {
		return nil, nil
	}
	if earlier := b.containerd.Load(); earlier != nil && earlier.Address == address {
		return earlier.Client, earlier.records
	}
	api, err := containerdapi.New(address, nil)
	if err != nil {
		logrus.WithError(err).Warnf("Cannot use Docker's containerd at %s", address.Socket)
		return nil, nil
	}
	ctx, stop := context.WithCancel(context.Background())
	go b.followTasks(ctx, api)
	records := newImageRecords(api)
	_ = b.containerd.Swap(&followedContainerd{api, records, stop}).close()
	return api, records
}

// A followedContainerd is a client of Docker's containerd, and the way to stop following its events.
type followedContainerd struct {
	*containerdapi.Client
	records *imageRecords
	stop    context.CancelFunc
}

func (c *followedContainerd) close() error {
	if c == nil {
		return nil
	}
	c.stop()
	return c.Close()
}

// followTasks gets the same events about our containers' processes as dockerd, also while that is away.
func (b *Backend) followTasks(ctx context.Context, api *containerdapi.Client) {
	_ = containerdPace.Until(ctx, func() (done bool) {
		events, err := api.SubscribeTo(ctx, []string{"/tasks/create", "/tasks/exit"}, grpc.WaitForReady(true))
		if err == nil {
			err = events.Each(func(event any) { b.handleTaskEvent(ctx, api, event) })
		}
		logrus.WithError(err).Debug("Lost the events of Docker's containerd")
		return false
	})
}

func (b *Backend) handleTaskEvent(ctx context.Context, api *containerdapi.Client, event any) {
	switch event := event.(type) {
	case *taskevents.TaskCreate:
		if cached := b.containers.peek(event.GetContainerID()); cached != nil && event.GetPid() != 0 {
			if onCreated := cached.onCreated.Swap(nil); onCreated != nil {
				(*onCreated)(int(event.GetPid()))
			}
		}
	case *taskevents.TaskExit:
		// The exit of an exec has an ID of its own.
		if cached := b.containers.peek(event.GetContainerID()); cached != nil && event.GetID() == event.GetContainerID() {
			if dir := cached.saveExit(taskExit{Code: int32(event.GetExitStatus()), At: event.GetExitedAt().AsTime()}); dir != "" {
				go killOrphans(ctx, api, backend.Ref{ID: event.GetContainerID(), Dir: dir})
			}
		}
	}
}

// runningSpec returns nil if Docker's containerd does not give the spec. It has one only from a container's
// start to its exit (moby's daemon/start.go).
func (d *daemon) runningSpec(ctx context.Context, id string) (spec *specs.Spec, _ backend.Runtime) {
	if d.containerd == nil {
		return nil, backend.Runtime{}
	}
	reply, err := d.containerd.Records.Get(ctx, &containersapi.GetContainerRequest{ID: id})
	if err != nil || json.Unmarshal(reply.GetContainer().GetSpec().GetValue(), &spec) != nil {
		return nil, backend.Runtime{}
	}
	return spec, containerdapi.RuntimeOf(reply.GetContainer())
}

// hasCRIPlugin reports whether Docker's containerd says that its CRI plugin runs. Only a warning depends
// on that, so it is not worth a long wait.
func (d *daemon) hasCRIPlugin(ctx context.Context) bool {
	if d.containerd == nil {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	reply, err := d.containerd.IntrospectionService().Plugins(ctx, "type=="+string(plugins.GRPCPlugin)+",id==cri")
	return err == nil && len(reply.GetPlugins()) > 0 && reply.GetPlugins()[0].GetInitErr() == nil
}
