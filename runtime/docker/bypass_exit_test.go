package docker

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/criserver/criserver/internal/host/containerdapi"
)

// frozenShim is a containerd that gives up on a task's shim after 2 s, until the shim thaws.
type frozenShim struct {
	tasks.TasksClient
	thaws time.Time
}

func (s frozenShim) Get(context.Context, *tasks.GetRequest, ...grpc.CallOption) (*tasks.GetResponse, error) {
	if time.Now().Before(s.thaws) {
		time.Sleep(2 * time.Second)
		return &tasks.GetResponse{Process: &task.Process{Status: task.Status_UNKNOWN}}, nil
	}
	return &tasks.GetResponse{Process: &task.Process{Status: task.Status_STOPPED, ExitStatus: 137}}, nil
}

func TestTheTrueExitIsAwaitedFromAShimThatIsReportedAsUnknown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := &daemon{containerd: &containerdapi.Client{Tasks: frozenShim{thaws: time.Now().Add(time.Minute)}}}
		exit := d.awaitExit(t.Context(), "id")
		require.NotNil(t, exit)
		assert.EqualValues(t, 137, exit.Code)
	})
}
