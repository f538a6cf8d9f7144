package docker

import (
	"context"

	"github.com/criserver/criserver/internal/backend"
)

// Start starts a created container.
//
// Deprecated: use StartTask.
func (b *Backend) Start(ctx context.Context, ref backend.Ref) (backend.State, error) {
	return b.StartTask(ctx, ref, func(int) {})
}

// StartPause starts a created pause container.
//
// Deprecated: use StartTask.
func (b *Backend) StartPause(ctx context.Context, ref backend.Ref, created func(pid int)) (backend.State, error) {
	return b.StartTask(ctx, ref, created)
}
