package runtime

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"

	"github.com/criserver/criserver/internal/errclass"
)

// A linkedLog is an adopted container's log, which stays cri-dockerd's link to Docker's own file. A copy
// in CRI's format would be a new file: with the earlier lines in it a log collector would send them twice,
// and without them `kubectl logs` would lose them.
type linkedLog struct{}

var errLinkedLog = errclass.Unsupported.Errorf("the container was adopted from cri-dockerd, and Docker writes and rotates its log until the container is replaced")

// linkLog makes the link if cri-dockerd has not. It does that only after a container's start.
func linkLog(v *containerView) error {
	if v.GetLogTarget() == "" {
		return nil
	}
	err := os.Symlink(v.GetLogTarget(), v.status.GetLogPath())
	if errors.Is(err, fs.ErrExist) || errors.Is(err, fs.ErrNotExist) { // No reader looks in a directory that is gone.
		return nil
	}
	return err
}

// unlinkLog removes a link that leads nowhere, now that Docker has removed the container.
func unlinkLog(v *containerView) {
	if v.GetLogTarget() == "" {
		return
	}
	if target, _ := os.Readlink(v.status.GetLogPath()); target == v.GetLogTarget() {
		_ = os.Remove(v.status.GetLogPath()) // kubelet removes a container's logs too.
	}
}

// Reopen is refused, as it is by cri-dockerd. kubelet then puts the link back.
func (linkedLog) Reopen() error                { return errLinkedLog }
func (linkedLog) Finish(context.Context) error { return nil }
func (linkedLog) Close()                       {}

// Tap is for a daemon with no attach of its own, which Docker has.
func (linkedLog) Tap(context.Context, io.Writer, io.Writer) <-chan error {
	failed := make(chan error, 1)
	failed <- errLinkedLog
	return failed
}
