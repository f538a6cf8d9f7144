package runtime

import (
	"context"
	"sync"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
)

// eventBacklog is how far a subscriber may fall behind. Events share their statuses, so it is cheap.
const eventBacklog = 2048

type events struct {
	mu          sync.Mutex
	subscribers map[*subscriber]struct{}
	ended       bool
}

type subscriber struct {
	queue chan *runtimeapi.ContainerEventResponse
	// cause is set before queue is closed.
	cause error
}

// GetContainerEvents streams every change of a pod or container. A subscriber that falls behind has
// its stream ended, so that it knows to list again.
func (s *Service) GetContainerEvents(_ *runtimeapi.GetEventsRequest, stream runtimeapi.RuntimeService_GetContainerEventsServer) error {
	sub := s.events.subscribe()
	defer s.events.unsubscribe(sub)
	// The headers tell a client that it is subscribed.
	if err := stream.SendHeader(nil); err != nil {
		return err
	}
	return sub.forward(stream.Context(), stream.Send)
}

// EndStreams ends every event stream, so that a graceful stop can finish.
func (s *Service) EndStreams() { s.events.end() }

func (s *Service) emit(p *pod, id string, kind runtimeapi.ContainerEventType) {
	s.events.publish(func() *runtimeapi.ContainerEventResponse {
		event := &runtimeapi.ContainerEventResponse{ContainerId: id, ContainerEventType: kind, CreatedAt: now()}
		event.PodSandboxStatus, event.ContainersStatuses = p.View().status, p.containerStatuses()
		return event
	})
}

func (sub *subscriber) forward(ctx context.Context, send func(*runtimeapi.ContainerEventResponse) error) error {
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case event, open := <-sub.queue:
			if !open {
				return sub.cause
			}
			if err := send(event); err != nil {
				return err
			}
		}
	}
}

var errShuttingDown = errclass.Unavailable.Errorf("criserver is shutting down")

func (e *events) subscribe() *subscriber {
	e.mu.Lock()
	defer e.mu.Unlock()
	sub := &subscriber{queue: make(chan *runtimeapi.ContainerEventResponse, eventBacklog)}
	if e.subscribers == nil {
		e.subscribers = map[*subscriber]struct{}{}
	}
	e.subscribers[sub] = struct{}{}
	if e.ended {
		e.drop(sub, errShuttingDown)
	}
	return sub
}

func (e *events) unsubscribe(sub *subscriber) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.subscribers, sub)
}

// publish takes the snapshot under the lock, so a later event never carries an older state.
func (e *events) publish(snapshot func() *runtimeapi.ContainerEventResponse) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.subscribers) == 0 {
		return
	}
	event := snapshot()
	for sub := range e.subscribers {
		select {
		case sub.queue <- event:
		default:
			e.drop(sub, errclass.Exhausted.Errorf("the subscriber fell %d events behind: list again, and subscribe again", eventBacklog))
		}
	}
}

func (e *events) end() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.ended = true
	for sub := range e.subscribers {
		e.drop(sub, errShuttingDown)
	}
}

func (e *events) drop(sub *subscriber, cause error) {
	delete(e.subscribers, sub)
	sub.cause = cause
	close(sub.queue)
}
