package docker

import (
	"archive/tar"
	"context"
	"io"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/docker/docker/api/types/container"
	"github.com/sirupsen/logrus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/pauseprogram"
)

// takesShortSeccomp reports whether a pause container gets pauseprogram.Seccomp in place of Docker's
// default profile, whose compilation is a tenth of a pod's start.
func (b *Backend) takesShortSeccomp(ctx context.Context, d *daemon, pause *backend.Pause) bool {
	handler := pause.Pod.Handler
	// Another runtime, or a wrapper that adds hooks, may make other calls under the filter.
	knownRuntime := !handler.Sandboxed && slices.Contains([]string{"runc", "crun"}, filepath.Base(handler.Runtime.Binary))
	return pause.Security.Seccomp.Type == runtimeapi.SecurityProfile_RuntimeDefault && d.hasBuiltinSeccomp() &&
		knownRuntime && !d.shortSeccompFailed.Load() && b.isKnownPause(ctx, d, pause)
}

// hasBuiltinSeccomp is false if daemon.json names a profile, which may forbid what ours allows.
// Docker 20.10 calls its own "default". For "unconfined", seccompOptions asks for the built-in one.
func (d *daemon) hasBuiltinSeccomp() bool {
	const option = "name=seccomp,profile="
	return slices.Contains([]string{option + "builtin", option + "default", option + "unconfined"}, d.securityOption("seccomp"))
}

// isKnownPause reads an image's program once. After a failure it says no, and the next pod reads again.
func (b *Backend) isKnownPause(ctx context.Context, d *daemon, pause *backend.Pause) bool {
	id := pause.Image.ID
	if pauseprogram.Path(pause.Args) == "" {
		return false
	}
	if known := b.images.get(id).knownPause; known != nil {
		return *known
	}
	read := b.pauseReads.DoChan(id, func() (any, error) {
		program, err := b.readPauseProgram(ctx, d, pause)
		if err == nil {
			b.images.edit(id, func(entry *imageEntry) { entry.knownPause = new(pauseprogram.Known(pause.Args, program)) })
		} else if ctx.Err() == nil {
			logrus.WithError(err).WithField("image", id).Warn("Could not read the pause program, so it gets Docker's default seccomp profile")
		}
		return nil, err
	})
	select {
	case <-read:
	case <-ctx.Done():
	}
	known := b.images.get(id).knownPause
	return known != nil && *known
}

// readPauseProgram returns nil for a file that cannot be a known program.
func (b *Backend) readPauseProgram(ctx context.Context, d *daemon, pause *backend.Pause) (content []byte, err error) {
	err = b.withScratch(ctx, d, pause.Image.ID, func(id string) error {
		name, info, err := d.resolvePath(ctx, id, pauseprogram.Path(pause.Args))
		if err != nil || !info.Mode.IsRegular() || info.Size > pauseprogram.MaxBytes {
			return err
		}
		return d.readArchive(ctx, id, name, func(_ container.PathStat, archive *tar.Reader) (err error) {
			if _, err = archive.Next(); err == nil {
				content, err = io.ReadAll(archive)
			}
			return err
		})
	})
	return content, err
}

// distrustShortSeccomp is for a container that has failed. If it had the short profile, that may be why,
// as under a runc that is newer than the list. So kubelet's next try gets Docker's default.
func (d *daemon) distrustShortSeccomp(ref backend.Ref) {
	if loadInfo(ref).ShortSeccomp && !d.shortSeccompFailed.Swap(true) {
		logrus.WithField("container", ref.ID).
			Warn("A pause container failed under the short seccomp profile, so the next ones get Docker's default until criserver restarts")
	}
}

// hasFailed tells a pause program's own failure from its end by SIGTERM or SIGKILL. 255 may be a lost exit code, but
// is also what runc's init fails with (libcontainer/init_linux.go), and a false alarm costs only speed.
func hasFailed(state backend.State) bool {
	return state.Phase == backend.Exited && state.ExitCode != 0 && state.ExitCode != 128+int32(syscall.SIGKILL)
}
