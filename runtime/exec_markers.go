package runtime

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// execMarker begins the name of an empty file in a pod's run directory, which goes on with a
// container's key, a dot and an exec's ID. It is stored state, and says that the command may be running.
const execMarker = "exec."

// execMarked leaves a marker on disk for as long as the command may be running.
func (s *Service) execMarked(ctx context.Context, c *container, command []string, streams backend.Streams) (code int, err error) {
	defer errclass.Recover(&err)
	var marker string
	defer func() { s.execsInUse.Delete(marker) }()
	code, err = s.backend.Exec(ctx, s.ref(c), command, streams, func(execID string) { marker = s.markExec(c, execID) })
	if _, refused := errors.AsType[backend.ExecRefused](err); err == nil || refused {
		_ = os.Remove(marker) // Otherwise the command may still run, and a reconcile makes sure that it has ended.
	}
	return code, err
}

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
	// Each probe that times out on a frozen shim leaves a marker. One goroutine for each pod keeps their kills from piling up.
	if len(entries) == 0 || !p.endingExecs.CompareAndSwap(false, true) {
		return
	}
	go func() {
		defer p.endingExecs.Store(false)
		s.runner.Background(func(ctx context.Context) { s.endMarkedExecs(ctx, dir, entries, keepMarkers) })
	}()
}

func (s *Service) endMarkedExecs(ctx context.Context, dir string, markers []os.DirEntry, keepMarkers bool) {
	for _, entry := range markers {
		marker := filepath.Join(dir, entry.Name())
		if _, inUse := s.execsInUse.Load(marker); !inUse && s.endExec(ctx, entry.Name()) && !keepMarkers {
			_ = os.Remove(marker)
		}
	}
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
