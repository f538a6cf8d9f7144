package containerdapi

import (
	"context"
	"syscall"
	"time"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"

	"github.com/criserver/criserver/internal/host/poll"
)

// SlowAnswer is below the 2 s for which containerd waits for a shim to describe a process.
const SlowAnswer = time.Second

// Process describes one of a container's execs, or its task if execID is empty, however long the shim takes.
//
// containerd gives up on a slow shim, and then reports a timeout, or in older versions the status
// UNKNOWN (getProcessState in its plugins/services/tasks/local.go). Both mean "ask again". An UNKNOWN that
// comes at once is returned, because that shim is dead or broken and will give no better answer.
func (c *Client) Process(ctx context.Context, id, execID string) (process *task.Process, err error) {
	gaveUp := poll.Quick.Until(ctx, func() bool {
		began := time.Now()
		var reply *tasksapi.GetResponse
		reply, err = c.Tasks.Get(ctx, &tasksapi.GetRequest{ContainerID: id, ExecID: execID})
		process = reply.GetProcess()
		if err != nil {
			return !shimTimedOut(err)
		}
		return process.GetStatus() != task.Status_UNKNOWN || time.Since(began) < SlowAnswer
	})
	if gaveUp != nil {
		return nil, ctx.Err()
	}
	return process, err
}

// Signal signals one of a container's execs, or its task if execID is empty. It is no error if that has ended.
func (c *Client) Signal(ctx context.Context, id, execID string, signal syscall.Signal) error {
	_, err := c.Tasks.Kill(ctx, &tasksapi.KillRequest{ContainerID: id, ExecID: execID, Signal: uint32(signal)})
	return Failure("signal the container", IgnoreNotFound(err))
}

// Wait waits for the exit of one of a container's execs, or of its task if execID is empty.
func (c *Client) Wait(ctx context.Context, id, execID string) (*tasksapi.WaitResponse, error) {
	return c.Tasks.Wait(ctx, &tasksapi.WaitRequest{ContainerID: id, ExecID: execID})
}

// DeleteTask is idempotent. It asks again if the shim was slow, or hung up: when a pod's last tasks are
// deleted together, their shim may exit before it has answered for each.
func (c *Client) DeleteTask(ctx context.Context, id string) (err error) {
	_ = poll.Quick.Until(ctx, func() bool {
		_, err = c.Tasks.Delete(ctx, &tasksapi.DeleteTaskRequest{ContainerID: id})
		return IgnoreNotFound(err) == nil || !shimHungUp(err) && !shimTimedOut(err)
	})
	return Failure("delete the container's task", IgnoreNotFound(err))
}
