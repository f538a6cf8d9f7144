package docker

import (
	"context"
	"fmt"
	"time"

	taskevents "github.com/containerd/containerd/api/events"
	"github.com/containerd/containerd/api/services/events/v1"
	"github.com/containerd/containerd/api/types"
	"github.com/sirupsen/logrus"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/criserver/criserver/internal/backend"
)

const (
	topicCreate = "/tasks/create"
	topicExit   = "/tasks/exit"
)

// followTasks hears what dockerd hears of our containers' processes, also while dockerd is away.
func (u *underlay) followTasks(ctx context.Context, ours *containerCache) {
	for ctx.Err() == nil {
		err := u.subscribe(ctx, ours)
		logrus.WithError(err).Debug("Lost the events of Docker's containerd")
		select {
		case <-ctx.Done():
		case <-time.After(underlayRetry):
		}
	}
}

func (u *underlay) subscribe(ctx context.Context, ours *containerCache) error {
	var request events.SubscribeRequest
	for _, topic := range []string{topicCreate, topicExit} {
		request.Filters = append(request.Filters, fmt.Sprintf("namespace==%q,topic==%q", u.namespace, topic))
	}
	stream, err := events.NewEventsClient(u.conn).Subscribe(ctx, &request, grpc.WaitForReady(true))
	if err != nil {
		return err
	}
	for {
		envelope, err := stream.Recv()
		if err != nil {
			return err
		}
		u.hear(ctx, ours, envelope)
	}
}

func (u *underlay) hear(ctx context.Context, ours *containerCache, envelope *types.Envelope) {
	payload := envelope.GetEvent().GetValue()
	switch envelope.GetTopic() {
	case topicCreate:
		var created taskevents.TaskCreate
		if proto.Unmarshal(payload, &created) != nil || created.GetPid() == 0 {
			return
		}
		if known := ours.peek(created.GetContainerID()); known != nil {
			if made := known.made.Swap(nil); made != nil {
				(*made)(int(created.GetPid()))
			}
		}
	case topicExit:
		var exit taskevents.TaskExit
		// An exec has an ID of its own.
		if proto.Unmarshal(payload, &exit) != nil || exit.GetID() != exit.GetContainerID() {
			return
		}
		if known := ours.peek(exit.GetContainerID()); known != nil {
			if dir := known.witness(witnessedExit{Code: int32(exit.GetExitStatus()), At: exit.GetExitedAt().AsTime()}); dir != "" {
				go u.killSurvivors(ctx, backend.Ref{ID: exit.GetContainerID(), Dir: dir})
			}
		}
	}
}
