package containerdapi

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	eventsapi "github.com/containerd/containerd/api/services/events/v1"
	imagesapi "github.com/containerd/containerd/api/services/images/v1"
	versionapi "github.com/containerd/containerd/api/services/version/v1"
	"github.com/containerd/containerd/api/types"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/typeurl/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
)

// imageDaemon has containerd's image records and events. An event stays in its queue until a barrier
// follows it, which is as late as a real one could be without blocking a Sync.
type imageDaemon struct {
	imagesapi.UnimplementedImagesServer
	eventsapi.UnimplementedEventsServer
	versionapi.UnimplementedVersionServer
	version string

	mu          sync.Mutex
	targets     map[string]string
	lists, gets int
	// deaf leaves new subscribers unsubscribed, and mute refuses barriers.
	deaf, mute  bool
	subscribers []*imageSubscriber
}

type imageSubscriber struct {
	filters string
	queued  []*types.Envelope
	send    chan []*types.Envelope
}

func (d *imageDaemon) Version(context.Context, *emptypb.Empty) (*versionapi.VersionResponse, error) {
	return &versionapi.VersionResponse{Version: d.version}, nil
}

func (d *imageDaemon) record(name string) *imagesapi.Image {
	return &imagesapi.Image{Name: name, Target: &types.Descriptor{Digest: d.targets[name]}}
}

func (d *imageDaemon) Get(_ context.Context, request *imagesapi.GetImageRequest) (*imagesapi.GetImageResponse, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.gets++
	if d.targets[request.GetName()] == "" {
		return nil, status.Error(codes.NotFound, "no such image")
	}
	return &imagesapi.GetImageResponse{Image: d.record(request.GetName())}, nil
}

func (d *imageDaemon) List(context.Context, *imagesapi.ListImagesRequest) (*imagesapi.ListImagesResponse, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lists++
	response := &imagesapi.ListImagesResponse{}
	for name := range d.targets {
		response.Images = append(response.Images, d.record(name))
	}
	return response, nil
}

func (d *imageDaemon) Subscribe(request *eventsapi.SubscribeRequest, stream eventsapi.Events_SubscribeServer) error {
	subscriber := &imageSubscriber{filters: strings.Join(request.GetFilters(), " "), send: make(chan []*types.Envelope, 1024)}
	d.edit(func() {
		if !d.deaf {
			d.subscribers = append(d.subscribers, subscriber)
		}
	})
	for {
		select {
		case <-stream.Context().Done():
			return nil
		case envelopes, open := <-subscriber.send:
			if !open {
				return status.Error(codes.Unavailable, "the daemon stops")
			}
			for _, envelope := range envelopes {
				if err := stream.Send(envelope); err != nil {
					return err
				}
			}
		}
	}
}

func (d *imageDaemon) Publish(_ context.Context, request *eventsapi.PublishRequest) (*emptypb.Empty, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.mute {
		return nil, status.Error(codes.PermissionDenied, "no publishing")
	}
	d.enqueue(&types.Envelope{Topic: request.GetTopic(), Event: request.GetEvent()})
	for _, subscriber := range d.subscribers {
		subscriber.send <- subscriber.queued
		subscriber.queued = nil
	}
	return &emptypb.Empty{}, nil
}

func (d *imageDaemon) enqueue(envelope *types.Envelope) {
	for _, subscriber := range d.subscribers {
		if strings.Contains(subscriber.filters, fmt.Sprintf("topic==%q", envelope.GetTopic())) {
			subscriber.queued = append(subscriber.queued, envelope)
		}
	}
}

func (d *imageDaemon) edit(change func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change()
}

// set removes the name if target is empty.
func (d *imageDaemon) set(name, target string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	topic, event := "/images/update", proto.Message(&eventtypes.ImageUpdate{Name: name})
	if d.targets[name] == "" {
		topic, event = "/images/create", &eventtypes.ImageCreate{Name: name}
	}
	if d.targets[name] = target; target == "" {
		topic, event = "/images/delete", &eventtypes.ImageDelete{Name: name}
		delete(d.targets, name)
	}
	encoded, err := typeurl.MarshalAnyToProto(event)
	if err != nil {
		panic(err)
	}
	d.enqueue(&types.Envelope{Topic: topic, Event: encoded})
}

// cut ends the subscriptions, and loses their queued events.
func (d *imageDaemon) cut() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, subscriber := range d.subscribers {
		close(subscriber.send)
	}
	d.subscribers = nil
}

func (d *imageDaemon) takeCounts() (lists, gets int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	lists, gets, d.lists, d.gets = d.lists, d.gets, 0, 0
	return lists, gets
}

// targetIndex has each name's target.
type targetIndex struct {
	mu      sync.Mutex
	targets map[string]string
	failure error
}

func (x *targetIndex) Put(_ context.Context, record images.Image) error {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.failure == nil {
		x.targets[record.Name] = record.Target.Digest.String()
	}
	return x.failure
}

func (x *targetIndex) Delete(name string) {
	x.mu.Lock()
	defer x.mu.Unlock()
	delete(x.targets, name)
}

type watchRig struct {
	*ImageWatch
	t      *testing.T
	daemon *imageDaemon
	index  *targetIndex
}

func newWatchRig(t *testing.T, daemon *imageDaemon) watchRig {
	daemon.targets = map[string]string{"old": "1"}
	socket := filepath.Join(t.TempDir(), "s")
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", socket)
	require.NoError(t, err)
	server := grpc.NewServer()
	imagesapi.RegisterImagesServer(server, daemon)
	eventsapi.RegisterEventsServer(server, daemon)
	versionapi.RegisterVersionServer(server, daemon)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	client, err := New(Address{Socket: socket, Namespace: "test"}, nil)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, client.Close()) })
	index := &targetIndex{targets: map[string]string{}}
	return watchRig{client.WatchImages(index), t, daemon, index}
}

func (r watchRig) synced(wanted string) map[string]string {
	assert.NoError(r.t, r.Sync(r.t.Context(), wanted))
	r.index.mu.Lock()
	defer r.index.mu.Unlock()
	return maps.Clone(r.index.targets)
}

// settle returns once a Sync needs no list.
func (r watchRig) settle() {
	require.Eventually(r.t, func() bool {
		r.synced("")
		lists, _ := r.daemon.takeCounts()
		return lists == 0
	}, time.Minute, time.Millisecond)
}

func (r watchRig) expectRequests(lists, gets int) {
	r.t.Helper()
	gotLists, gotGets := r.daemon.takeCounts()
	assert.Equal(r.t, []int{lists, gets}, []int{gotLists, gotGets}, "lists and gets")
}

func TestSyncReadsOnlyWhatChanged(t *testing.T) {
	r := newWatchRig(t, &imageDaemon{version: "v2.4.2"})
	r.settle()
	assert.Equal(t, map[string]string{"old": "1"}, r.synced("absent"))
	r.expectRequests(0, 0)

	r.daemon.set("new", "2")
	r.daemon.set("new", "3")
	r.daemon.set("old", "")
	assert.Equal(t, map[string]string{"new": "3"}, r.synced(""))
	r.expectRequests(0, 2)

	for i := range 2 * maxMarked {
		r.daemon.set(fmt.Sprint(i), "4")
	}
	assert.Len(t, r.synced(""), 2*maxMarked+1)
	r.expectRequests(1, 0)
}

func TestSyncListsWhereBarriersDoNotComeBack(t *testing.T) {
	for name, daemon := range map[string]*imageDaemon{"never subscribed": {deaf: true}, "refused": {mute: true}} {
		t.Run(name, func(t *testing.T) {
			r := newWatchRig(t, daemon)
			for _, target := range []string{"2", "3", "4", "5"} {
				daemon.set("old", target)
				assert.Equal(t, map[string]string{"old": target}, r.synced(""))
			}
			r.expectRequests(4, 0)
		})
	}
}

func TestSyncAfterAFailedSyncMissesNothing(t *testing.T) {
	r := newWatchRig(t, &imageDaemon{})
	r.settle()
	r.daemon.set("old", "2")
	r.index.failure = errors.New("cannot read the manifest")
	require.ErrorIs(t, r.Sync(t.Context(), ""), r.index.failure)
	r.index.failure = nil
	assert.Equal(t, map[string]string{"old": "2"}, r.synced(""))
}

func TestChangesWithoutAnEvent(t *testing.T) {
	r := newWatchRig(t, &imageDaemon{version: "1.7.24~ds1"})
	r.settle()
	r.daemon.edit(func() { r.daemon.targets = map[string]string{"wanted": "2", "other": "3"} })
	assert.Equal(t, "2", r.synced("wanted")["wanted"])
	r.expectRequests(0, 1)
	require.NoError(t, r.Relist(t.Context()))
	assert.Equal(t, map[string]string{"wanted": "2", "other": "3"}, r.synced(""))
}

func TestRacingCallersEachSeeTheirOwnChange(t *testing.T) {
	r := newWatchRig(t, &imageDaemon{})
	var callers sync.WaitGroup
	for seed, name := range []string{"a", "b", "c", "d"} {
		callers.Go(func() {
			random := rand.New(rand.NewPCG(uint64(seed), 0))
			for step := range 200 {
				target := fmt.Sprint(step)
				if random.IntN(4) == 0 {
					target = ""
				}
				r.daemon.set(name, target)
				switch random.IntN(40) {
				case 0:
					r.daemon.cut()
				case 1:
					assert.NoError(t, r.Relist(t.Context()))
				}
				assert.Equal(t, target, r.synced("")[name], "step %d of %s", step, name)
			}
		})
	}
	callers.Wait()
}
