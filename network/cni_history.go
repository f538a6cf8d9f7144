package network

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/containernetworking/cni/pkg/types"
)

// history is what a pod's DEL knows of earlier failures. It is not saved:
// after a restart DEL only retries for longer before it skips a plugin.
type history struct {
	failedAdd *failedAdd
	// waitingSince is when a plugin that could be skipped was first given time to recover.
	waitingSince time.Time
}

type failedAdd struct {
	// pluginsRun includes the one that failed.
	pluginsRun int
	err        error
}

// endedWith reports whether a plugin gave the ADD this very error.
func (a *failedAdd) endedWith(err error) bool {
	first, reported := errors.AsType[*types.Error](a.err)
	second, again := errors.AsType[*types.Error](err)
	return reported && again && first.Code == second.Code && first.Error() == second.Error()
}

// histories holds a history for each pod whose last ADD or DEL failed.
type histories struct {
	mu    sync.Mutex
	byPod map[string]history
}

func (h *histories) get(podID string) history {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.byPod[podID]
}

func (h *histories) set(podID string, past history) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.byPod == nil {
		h.byPod = map[string]history{}
	}
	h.byPod[podID] = past
}

func (h *histories) forget(podID string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.byPod, podID)
}

// countingRunner tells how far libcni got along a chain.
type countingRunner struct {
	pluginRunner
	runs int
}

func (r *countingRunner) ExecPlugin(ctx context.Context, path string, stdin []byte, environ []string) ([]byte, error) {
	r.runs++
	return r.pluginRunner.ExecPlugin(ctx, path, stdin, environ)
}
