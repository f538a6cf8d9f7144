package shim

import (
	"context"
	"sync"

	"github.com/moby/locker"
	"github.com/moby/sys/mountinfo"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/errclass"
)

// For each new task containerd connects to the group's shim. If that takes over 100 ms, as it can on a busy
// node, it unlinks the socket and starts a second shim on it (newShimSocket in its
// cmd/containerd-shim-runc-v2/manager/manager_linux.go). At its next start it then looks for the first shim's
// tasks in the second, and kills them. A mount point cannot be unlinked, so during a create the socket is
// mounted on itself. containerd then fails before it has made anything, and the create is tried again.

var (
	// guardLocks is by socket, so that one pod's unmount does not hold up another's start.
	guardLocks locker.Locker
	// guardCounts has the number of creates under way for each socket. Stacked mounts could not count them,
	// because propagation doubles such a stack with each mount.
	guardCounts sync.Map
)

// GuardSocket keeps the group's shim from being replaced, until release is called.
func (g Group) GuardSocket(ctx context.Context) (release func()) {
	sockets := g.sockets()
	for _, socket := range sockets {
		guard(ctx, socket)
	}
	return func() {
		for _, socket := range sockets {
			unguard(socket)
		}
	}
}

// MetGuard recognises a create in which containerd tried to replace a guarded socket.
func MetGuard(err error) bool {
	return errclass.Mentions(err, "remove pre-existing socket") && errclass.Mentions(err, unix.EBUSY.Error())
}

func guard(ctx context.Context, socket string) {
	recount(socket, +1, func(int) {
		// A dead shim's socket must be replaced, also if a crashed server has left it guarded.
		if !listening(ctx, socket) {
			unmount(socket)
		} else if mounted, err := mountinfo.Mounted(socket); err == nil && !mounted {
			if err := unix.Mount(socket, socket, "", unix.MS_BIND, ""); err != nil {
				logrus.WithError(err).WithField("socket", socket).Debug("A shim's socket is not guarded")
			}
		}
	})
}

func unguard(socket string) {
	recount(socket, -1, func(creates int) {
		if creates == 0 {
			guardCounts.Delete(socket)
			unmount(socket)
		}
	})
}

// recount calls then with the socket's new count, and under its lock.
func recount(socket string, change int, then func(creates int)) {
	guardLocks.Lock(socket)
	defer func() { _ = guardLocks.Unlock(socket) }()
	before, _ := guardCounts.LoadOrStore(socket, 0)
	creates := before.(int) + change
	guardCounts.Store(socket, creates)
	then(creates)
}

func unmount(socket string) {
	_ = unix.Unmount(socket, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) // It is often not mounted.
}
