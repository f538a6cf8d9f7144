package pods

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// slowServer has containers that ignore SIGTERM, and that something else removes.
type slowServer struct {
	runtimeapi.RuntimeServiceClient
	mu     sync.Mutex
	graces map[string]int64
}

func (s *slowServer) StopContainer(ctx context.Context, request *runtimeapi.StopContainerRequest, _ ...grpc.CallOption) (*runtimeapi.StopContainerResponse, error) {
	time.Sleep(time.Duration(request.GetTimeout()) * time.Second)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.graces[request.GetContainerId()] = request.GetTimeout()
	return nil, ctx.Err()
}

func (*slowServer) RemoveContainer(context.Context, *runtimeapi.RemoveContainerRequest, ...grpc.CallOption) (*runtimeapi.RemoveContainerResponse, error) {
	return nil, status.Error(codes.NotFound, "it is gone")
}

func running(id, grace string, age time.Duration) *runtimeapi.Container {
	return &runtimeapi.Container{
		Id: id, Metadata: &runtimeapi.ContainerMetadata{Name: id}, State: runtimeapi.ContainerState_CONTAINER_RUNNING,
		Annotations: map[string]string{graceAnnotation: grace}, CreatedAt: time.Now().Add(-age).UnixNano(),
	}
}

func TestGracePeriodsRunInParallelAndOutlastThePatience(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, start := &slowServer{graces: map[string]int64{}}, time.Now()
		require.NoError(t, Server{RuntimeServiceClient: server}.Remove(t.Context(), []*Pod{
			{Containers: []*runtimeapi.Container{running("long", "3600", 0), running("zero", "0", 0)}},
			{Containers: []*runtimeapi.Container{running("unset", "", 0)}},
		}, time.Second))
		assert.Equal(t, map[string]int64{"long": 3600, "zero": 2, "unset": 30}, server.graces)
		assert.Equal(t, time.Hour, time.Since(start))
	})
}

func TestSteady(t *testing.T) {
	steady := func(ages ...time.Duration) bool {
		pod := &Pod{Containers: []*runtimeapi.Container{running("other", "", 0)}}
		for _, age := range ages {
			pod.Containers = append(pod.Containers, running("main", "", age))
		}
		return pod.Steady(pod.Containers[1])
	}
	assert.True(t, steady(time.Minute))
	assert.True(t, steady(time.Minute, time.Hour), "it crashed long ago")
	assert.False(t, steady(time.Minute, 5*time.Minute), "it is between two crashes")
	assert.False(t, steady(time.Second), "it is too new")
}
