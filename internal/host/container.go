package host

import (
	"context"
	"path"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/cgroup"
	"github.com/criserver/criserver/internal/host/poll"
)

// killRetryLimit ends the wait for a process that is stuck in the kernel. It dies when it comes out.
const killRetryLimit = 2 * time.Second

// A Container is a container as the kernel knows it. Its methods free what a daemon, a shim or the OCI
// runtime leaves when it is killed halfway, and what no daemon's API can reach any more.
type Container struct {
	ID     string
	Cgroup backend.Cgroup
}

// ContainerAt takes the cgroupsPath of the container's OCI spec, which is empty if it is not known.
func ContainerAt(id, cgroupsPath string) Container {
	resolved, scope := cgroup.ResolveOCIPath(cgroupsPath)
	return Container{ID: id, Cgroup: backend.Cgroup{Path: resolved, Scope: scope}}
}

// Processes lists what runs in the container's cgroup.
func (c Container) Processes() []int {
	if c.Cgroup.Path == "" {
		return nil
	}
	pids, _ := cgroup.At(c.Cgroup.Path).Processes() // The cgroup is usually gone.
	return pids
}

// KillProcesses empties the container's cgroup. A process that the daemon has forgotten would
// otherwise run on beside the replacement that kubelet starts.
func (c Container) KillProcesses(ctx context.Context) {
	c.KillProcessesIf(ctx, func() bool { return true })
}

// KillProcessesIf is KillProcesses, but asks orphaned before each round of kills. It lists the
// processes first, so that it never kills one of a run that began after the answer.
func (c Container) KillProcessesIf(ctx context.Context, orphaned func() bool) {
	poll.Every(2*time.Millisecond).For(ctx, killRetryLimit, func() bool {
		pids := c.Processes()
		return ctx.Err() != nil || len(pids) == 0 || !orphaned() || !c.killEach(pids)
	})
}

// killEach reports whether any of the processes was still there.
func (c Container) killEach(pids []int) (found bool) {
	for _, pid := range pids {
		if process, err := OpenProcess(pid, c.ID); err == nil {
			found = process.Signal(unix.SIGKILL) == nil || found
			process.Close()
		}
	}
	return found
}

// AbortStart kills each run of the OCI runtime that is creating or starting the container, and all
// that it has put in the cgroup. The shim then fails the start, and the daemon cleans up as usual.
func (c Container) AbortStart(ctx context.Context) {
	if err := killRuntime(c.ID, "create", "start"); err != nil {
		logrus.WithError(err).WithField("container", c.ID).Warn("The OCI runtime was not killed")
	}
	c.KillProcesses(ctx)
}

// RemoveCgroup removes the container's cgroup if it is empty. It leaves a scope to systemd, and leaves a
// cgroup that is not named after the container, which an NRI plugin may have chosen for others too.
func (c Container) RemoveCgroup() {
	if group := c.Cgroup; !group.Scope && path.IsAbs(group.Path) && path.Base(group.Path) == c.ID {
		cgroup.RemoveEmpty(group.Path)
	}
}
