package containerd

import (
	"context"
	"errors"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/v2/core/mount"

	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/containerdapi"
	"github.com/criserver/criserver/internal/host/shim"
)

const (
	// createTries counts creates that really failed, so a slow node uses up no more than a quick one.
	createTries = 15
	// oldBundleTries lasts longer than kubelet waits for a start. It ends the wait for a bundle that will never go.
	oldBundleTries = 150
)

// createTask tries again while it meets what an interrupted create has left. AbortStart ends the waits
// between tries, but never a request that is under way.
func (b *Backend) createTask(ctx context.Context, c *container, s *settings, rootfs []mount.Mount) (int, error) {
	request := &tasksapi.CreateTaskRequest{ContainerID: c.id, RuntimePath: s.shim, Terminal: s.process.Terminal}
	if s.stdin {
		request.Stdin = c.path(stdinFIFO)
	}
	switch {
	case s.pause:
	case s.process.Terminal:
		request.Stdout = c.path(terminalFIFO)
	case s.sandboxed:
		request.Stdout, request.Stderr = c.path(outputFIFOs[stdoutSpool]), c.path(outputFIFOs[stderrSpool])
	default:
		request.Stdout, request.Stderr = c.path(stdoutSpool), c.path(stderrSpool)
	}
	var reply *tasksapi.CreateTaskResponse
	var err error
	tries := 0
	c.createRetry.Until(ctx, func(waiting context.Context) (done bool) {
		leave, blocked := b.shims.enterCreate(waiting, s.podID, c.id, func() bool { return b.api.Shim(s.podID).Listening(ctx) })
		if blocked != nil {
			err = errors.New("another container of the pod is still being started or deleted")
			return true
		}
		request.Rootfs = mount.ToProto(withMountLabel(b.withoutSync(rootfs), s.mountLabel))
		reply, err = b.createInShim(ctx, s.podID, request)
		leave(err == nil)
		if shim.MetGuard(err) {
			return false // Only the node's slowness is at fault, so this try does not count.
		}
		tries++
		return err == nil || ctx.Err() != nil || !b.prepareRetry(ctx, c, s, err, tries)
	})
	return int(reply.GetPid()), err
}

// prepareRetry reports whether a failed create is worth another try, and clears the way for it.
func (b *Backend) prepareRetry(ctx context.Context, c *container, s *settings, err error, tries int) bool {
	switch {
	case errclass.Mentions(err, c.id+": file exists") && tries < oldBundleTries:
		// The daemon is still undoing an interrupted create, whose bundle directory is in the way
		// (NewBundle in containerd's core/runtime/v2/bundle.go).
		return true
	case tries >= createTries:
		return false
	case metRuntimeState(err, c.id), containerdapi.MetDepartingShim(err):
		// The shimGates keep the shim during our own deletions, but not after another client's, nor after
		// the failure of a create beside this one.
		b.undoCreate(ctx, c, s)
		return true
	}
	// The daemon's late undoing of an earlier create has removed this one's bundle. A user's mistake
	// can read the same, so this counts only after an interrupted start.
	return c.interrupted.Load() && errclass.Mentions(err, "no such file or directory")
}

// metRuntimeState recognises how a new runc, an old runc and crun refuse a container that they have begun before.
func metRuntimeState(err error, id string) bool {
	return errclass.Mentions(err, "container with given ID already exists", "container's cgroup is not empty", "container with id exists", "`"+id+"` already exists")
}
