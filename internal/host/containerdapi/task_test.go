package containerdapi

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

type answer struct {
	after  time.Duration
	status task.Status
	err    error
}

// scriptedTasks gives its answers in turn, and repeats the last.
type scriptedTasks struct {
	tasksapi.TasksClient
	answers []answer
}

func (s *scriptedTasks) Get(context.Context, *tasksapi.GetRequest, ...grpc.CallOption) (*tasksapi.GetResponse, error) {
	next := s.answers[0]
	if len(s.answers) > 1 {
		s.answers = s.answers[1:]
	}
	time.Sleep(next.after)
	return &tasksapi.GetResponse{Process: &task.Process{Status: next.status}}, next.err
}

func TestProcessWaitsForASlowShimButNotADeadOne(t *testing.T) {
	for name, test := range map[string]struct {
		first answer
		want  task.Status
	}{
		"a timeout":       {answer{after: 2 * time.Second, err: status.Error(codes.DeadlineExceeded, "slow")}, task.Status_STOPPED},
		"a wordy timeout": {answer{after: 2 * time.Second, err: status.Error(codes.Unknown, "get state: context deadline exceeded")}, task.Status_STOPPED},
		"a late UNKNOWN":  {answer{after: 2 * time.Second}, task.Status_STOPPED},
		"UNKNOWN at once": {answer{}, task.Status_UNKNOWN},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := &Client{Tasks: &scriptedTasks{answers: []answer{test.first, test.first, {status: task.Status_STOPPED}}}}
				process, err := c.Process(t.Context(), "id", "")
				require.NoError(t, err)
				assert.Equal(t, test.want, process.GetStatus())
			})
		})
	}
}

func TestASlowShimIsNotTakenForADeadOneWhenTheCallerLeaves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		c := &Client{Tasks: &scriptedTasks{answers: []answer{{after: 2 * time.Second}}}}
		_, err := c.Process(ctx, "id", "")
		assert.ErrorIs(t, err, context.DeadlineExceeded)
	})
}
