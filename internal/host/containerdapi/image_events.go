package containerdapi

import (
	"context"
	"crypto/rand"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	"github.com/sirupsen/logrus"
	"google.golang.org/protobuf/types/known/timestamppb"
)

const (
	// barrierTopic is followed by a word that tells one subscription's barriers from another's.
	barrierTopic = "/criserver/barrier/"
	// maxMarked is about where one list becomes quicker than a request for each name.
	maxMarked = 32
)

// imageEvents is one subscription to image events, and the records that must be read again.
//
// Events arrive late, so their absence proves nothing. But containerd publishes an image's event before it
// answers the request that caused it, and delivers events in order, dropping none (its core/metadata/images.go
// and core/events/exchange). So we publish an event of our own, a barrier. When that comes back, so have
// the events of all changes that were finished before it.
type imageEvents struct {
	client *Client
	topic  string
	ended  chan struct{}
	// incomplete is set if the daemon changes some records without an event.
	incomplete atomic.Bool

	mu sync.Mutex
	// confirmed is set by the first event. Until then the daemon may not have subscribed us, and a barrier may be lost.
	confirmed bool
	// listed is set while marked has every name that has changed since the last list began.
	listed bool
	marked map[string]struct{}
	// barriers are those that a caller waits for, by number. A number is sent as a time, because that is a
	// type that every release of ctr can print.
	barriers    map[int64]chan struct{}
	lastBarrier int64
}

func followImageEvents(client *Client) *imageEvents {
	e := &imageEvents{
		client: client, topic: barrierTopic + rand.Text(), ended: make(chan struct{}),
		marked: map[string]struct{}{}, barriers: map[int64]chan struct{}{},
	}
	go func() {
		defer close(e.ended)
		logrus.WithError(e.follow()).Debug("Lost containerd's image events")
	}()
	return e
}

// follow returns when the connection breaks or the client is closed.
func (e *imageEvents) follow() error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	daemon, err := e.client.Version(ctx)
	if err != nil {
		return err
	}
	// The transfer service of 1.7 publishes no image events: https://github.com/containerd/containerd/issues/13494.
	e.incomplete.Store(strings.HasPrefix(strings.TrimPrefix(daemon.Version, "v"), "1.7."))
	events, err := e.client.SubscribeTo(ctx, []string{"/images/create", "/images/update", "/images/delete", e.topic})
	if err != nil {
		return err
	}
	return events.Each(e.handle)
}

func (e *imageEvents) handle(event any) {
	switch event := event.(type) {
	case *eventtypes.ImageCreate:
		e.mark(event.GetName())
	case *eventtypes.ImageUpdate:
		e.mark(event.GetName())
	case *eventtypes.ImageDelete:
		e.mark(event.GetName())
	case *timestamppb.Timestamp:
		e.endBarrier(event.AsTime().UnixNano())
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.confirmed = true
}

func (e *imageEvents) hasEnded() bool {
	select {
	case <-e.ended:
		return true
	default:
		return false
	}
}

// catchUp waits for the events of all changes that were finished before the call, and reports whether it got them.
func (e *imageEvents) catchUp(ctx context.Context) bool {
	number, arrived, confirmed := e.beginBarrier()
	defer e.endBarrier(number)
	// A barrier that is not waited for serves to confirm the subscription.
	if err := e.client.EventService().Publish(ctx, e.topic, timestamppb.New(time.Unix(0, number))); err != nil || !confirmed {
		return false
	}
	select {
	case <-arrived:
		return true
	case <-e.ended:
	case <-ctx.Done():
	}
	return false
}

func (e *imageEvents) beginBarrier() (number int64, arrived <-chan struct{}, confirmed bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.lastBarrier = max(e.lastBarrier+1, time.Now().UnixNano())
	e.barriers[e.lastBarrier] = make(chan struct{})
	return e.lastBarrier, e.barriers[e.lastBarrier], e.confirmed
}

func (e *imageEvents) endBarrier(number int64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if arrived := e.barriers[number]; arrived != nil {
		close(arrived)
		delete(e.barriers, number)
	}
}

func (e *imageEvents) mark(name string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.marked) == maxMarked {
		e.listed = false
		return
	}
	e.marked[name] = struct{}{}
}

func (e *imageEvents) markAll() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.listed = false
}

// takeMarked says which records the caller must now read.
func (e *imageEvents) takeMarked() (names []string, all bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	names, all = slices.Collect(maps.Keys(e.marked)), !e.listed
	clear(e.marked)
	e.listed = e.confirmed
	return names, all
}
