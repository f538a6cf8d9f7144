package containerd

import (
	"context"
	"strings"
	"time"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"
	"google.golang.org/grpc/codes"
)

// slowAnswer is below the 2 s for which containerd waits for a shim's word on a process.
const slowAnswer = time.Second

// process returns the state of a container's task, or of one of its execs, however long the shim takes.
// containerd gives up on a slow shim, and then reports a timeout or an unknown status, by its version
// (getProcessState in plugins/services/tasks/local.go).
func (daemon *connection) process(ctx context.Context, id, execID string) (process *task.Process, err error) {
	poll(ctx, forever, func() bool {
		began := time.Now()
		var reply *tasksapi.GetResponse
		reply, err = daemon.tasks.Get(ctx, &tasksapi.GetRequest{ContainerID: id, ExecID: execID})
		process = reply.GetProcess()
		if err != nil {
			return !shimTimedOut(err)
		}
		return process.GetStatus() != task.Status_UNKNOWN || time.Since(began) < slowAnswer
	})
	return process, err
}

// shimTimedOut recognises a timer of the daemon's own, which it reports under several codes.
func shimTimedOut(err error) bool {
	return daemonCode(err) == codes.DeadlineExceeded || strings.Contains(err.Error(), context.DeadlineExceeded.Error())
}

// deleteTask asks again if the shim was slow, or hung up: when a pod's last tasks are deleted together,
// it may leave before it has answered for each.
func (daemon *connection) deleteTask(ctx context.Context, id string) (err error) {
	poll(ctx, forever, func() bool {
		_, err = daemon.tasks.Delete(ctx, &tasksapi.DeleteTaskRequest{ContainerID: id})
		return unlessAbsent(err) == nil || !shimHungUp(err) && !shimTimedOut(err)
	})
	return failure("delete the container's task", unlessAbsent(err))
}
