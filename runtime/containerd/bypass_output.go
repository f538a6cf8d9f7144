package containerd

import (
	"context"
	"maps"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/host/poll"
)

// takeOverInterval is the longest that a container blocks after its shim has met a full disk.
const takeOverInterval = 2 * time.Second

// hasWriter reports whether any process can still write to a stream, or whether that is not known.
func (o shimOutput) hasWriter() bool {
	pipe, err := unix.Open(o.Pipe.Path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return true
	}
	defer unix.Close(pipe)
	state := []unix.PollFd{{Fd: int32(pipe)}}
	_, _ = unix.Poll(state, 0)
	return state[0].Revents&unix.POLLHUP == 0
}

// finishingOutput reports whether the shim is copying the last of some stream, and of none that could go on.
func (s taskShim) finishingOutput() (finishing bool) {
	for _, output := range s.Outputs {
		if output.File.open() {
			if !output.Pipe.open() || output.hasWriter() {
				return false
			}
			finishing = true
		}
	}
	return finishing
}

// awaitOutput reports whether the shim has closed an ended task's outputs. It waits for as long as the
// shim is only behind with its copying, but briefly if a process outside the container may hold a stream
// open. The caller then deletes the task instead, so this also waits while mayDelete says that it cannot.
func (s taskShim) awaitOutput(ctx context.Context, mayDelete func() bool) bool {
	const patience = 250 * time.Millisecond
	if len(s.Outputs) == 0 {
		return false
	}
	return poll.Quick.For(ctx, patience, s.closedOutput) ||
		poll.Quick.Until(ctx, func() bool { return s.closedOutput() || !s.finishingOutput() && mayDelete() }) == nil && s.closedOutput()
}

// closedOutput reports whether the shim has closed all of Outputs.
func (s taskShim) closedOutput() bool {
	for _, output := range s.Outputs {
		if output.File.open() {
			return false
		}
	}
	return true
}

// takeOverOutput copies the streams that the shim has given up, by opening its end of each pipe through
// /proc. The shim stops copying a stream for good at its first failed write, as on a full disk (copyPipes
// in containerd's cmd/containerd-shim-runc-v2/process/io.go). The container would then block for ever.
func (c *container) takeOverOutput(life context.Context) {
	cached := c.cached()
	if cached.task == nil || cached.drained || cached.taskDeleted {
		return
	}
	for spool, output := range cached.task.Shim.Outputs {
		if !output.File.open() && output.Pipe.open() {
			// A stream that simply ended makes a copy that ends at once.
			_ = c.copyToSpool(life, output.Pipe.Path, os.O_RDONLY|unix.O_NONBLOCK, spool)
		}
	}
}

// watchShimOutputs runs until Close.
func (b *Backend) watchShimOutputs() {
	_ = poll.Every(takeOverInterval).Until(b.life, func() (done bool) {
		b.mu.Lock()
		containers := slices.Collect(maps.Values(b.containers))
		b.mu.Unlock()
		for _, c := range containers {
			if c.cached().exit == nil {
				c.takeOverOutput(b.life)
			}
		}
		return false
	})
}
