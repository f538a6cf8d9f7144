package runtime

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// The exit codes that a shell gives.
const (
	cannotRunCode = 126
	notFoundCode  = 127
)

// These match what runc, crun and runsc say.
var (
	programNotFound  = regexp.MustCompile(`(?is)(exec: "|executable).*(not found|no such file|not a directory)`)
	containerStopped = regexp.MustCompile(`(?i)in a (stopped|paused) |container that has stopped|is not running`)
)

// exec runs a command in a container. One that cannot be run exits as it would in a shell, because
// kubelet ignores a probe that ends in an error (pkg/kubelet/prober/worker.go).
func (s *Service) exec(ctx context.Context, c *container, command []string, streams backend.Streams) (int, error) {
	code, err := s.execInTime(ctx, c, command, streams)
	refusal, refused := errors.AsType[backend.ExecRefused](err)
	if !refused {
		return code, err
	}
	if containerStopped.MatchString(refusal.Reason) {
		return 0, errclass.WrongState.Wrap(err)
	}
	to := streams.Stderr
	if streams.TTY || to == nil {
		to = streams.Stdout
	}
	if to != nil {
		_, _ = fmt.Fprintln(to, refusal.Reason)
	}
	if programNotFound.MatchString(refusal.Reason) {
		return notFoundCode, nil
	}
	return cannotRunCode, nil
}

// When its context ends, the backend kills a command. These bound the wait for that, which a frozen daemon
// or shim could make endless. The kill goes on without the caller.
const (
	cancelPatience = 500 * time.Millisecond
	// deadlinePatience is longer, because a command that exited in time is no timeout, though its exit
	// code can come late. After an exit Docker waits 2 s for background children to close the streams,
	// and may spend as long on an earlier exec first (ProcessEvent in moby's daemon/monitor.go).
	deadlinePatience = 5 * time.Second
)

// execInTime returns soon after ctx ends, whatever the daemon does.
func (s *Service) execInTime(ctx context.Context, c *container, command []string, streams backend.Streams) (int, error) {
	type result struct {
		code int
		err  error
	}
	done := make(chan result, 1)
	go func() {
		code, err := s.execMarked(ctx, c, command, streams)
		done <- result{code, err}
	}()
	select {
	case r := <-done:
		return r.code, r.err
	case <-ctx.Done():
	}
	patience := cancelPatience
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		patience = deadlinePatience
	}
	select {
	case r := <-done:
		return r.code, r.err
	case <-time.After(patience):
		return 0, ctx.Err()
	}
}

// execMarked leaves a marker on disk for as long as the command may be running.
func (s *Service) execMarked(ctx context.Context, c *container, command []string, streams backend.Streams) (int, error) {
	var marker string
	code, err := s.backend.Exec(ctx, s.ref(c), command, streams, func(execID string) { marker = s.markExec(c, execID) })
	if _, refused := errors.AsType[backend.ExecRefused](err); err == nil || refused {
		_ = os.Remove(marker) // Otherwise the command may still run, and a reconcile makes sure that it has ended.
	}
	s.execsInUse.Delete(marker)
	return code, err
}

// execMarker begins the name of an empty file in a pod's run directory, which goes on with a
// container's key, a dot and an exec's ID. It is stored state, and says that the command may be running.
const execMarker = "exec."

// markExec does not fail: where /run is full, a command can only outlive our crash.
func (s *Service) markExec(c *container, execID string) string {
	marker := filepath.Join(s.options.RunDir, c.pod.Key(), execMarker+c.Key()+"."+execID)
	s.execsInUse.Store(marker, nil)
	_ = os.WriteFile(marker, nil, 0o600)
	return marker
}

// endAbandonedExecs kills, in the background, the commands whose callers were cut off by our crash or
// by the daemon's. Nothing else would enforce their timeouts.
func (s *Service) endAbandonedExecs(p *pod, keepMarkers bool) {
	dir := filepath.Join(s.options.RunDir, p.Key())
	entries, _ := os.ReadDir(dir) // A stopped pod has none.
	entries = slices.DeleteFunc(entries, func(entry os.DirEntry) bool { return !strings.HasPrefix(entry.Name(), execMarker) })
	// One at a time for each pod: every probe of a frozen shim leaves a marker.
	if len(entries) == 0 || !p.endingExecs.CompareAndSwap(false, true) {
		return
	}
	go func() {
		defer p.endingExecs.Store(false)
		s.runner.Background(func(ctx context.Context) {
			for _, entry := range entries {
				marker := filepath.Join(dir, entry.Name())
				if _, inUse := s.execsInUse.Load(marker); !inUse && s.endExec(ctx, entry.Name()) && !keepMarkers {
					_ = os.Remove(marker)
				}
			}
		})
	}()
}

// endExec reports whether the command that a marker names has surely ended.
func (s *Service) endExec(ctx context.Context, markerName string) bool {
	key, execID, _ := strings.Cut(strings.TrimPrefix(markerName, execMarker), ".")
	c := s.containers.ByKey(key)
	if c == nil || !c.View().live() {
		return true
	}
	err := errclass.NotFound.Ignore(s.backend.EndExec(ctx, s.ref(c), execID))
	if err != nil {
		c.Log().WithError(err).Debug("Will try again to end an abandoned command")
	}
	return err == nil
}
