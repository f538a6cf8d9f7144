package containerd

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/leases"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// cleanupTimeout bounds an undo that outlives its request.
const cleanupTimeout = 30 * time.Second

func detach(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
}

// freshDir returns a function that makes dir, emptied of what an earlier run left, on its first success.
func freshDir(dir string) func() (string, error) {
	var mu sync.Mutex
	var ready bool
	return func() (string, error) {
		mu.Lock()
		defer mu.Unlock()
		if ready {
			return dir, nil
		}
		if err := unmountChildren(dir); err != nil {
			return "", err
		}
		if err := os.RemoveAll(dir); err != nil {
			return "", err
		}
		err := os.MkdirAll(dir, 0o700)
		ready = err == nil
		return dir, err
	}
}

// withLease keeps what work makes from the daemon's garbage collector until it returns. The sweep
// finds a lease that we could not delete; the expiry is for a server that never comes back.
func (b *Backend) withLease(ctx context.Context, work func(context.Context) error) error {
	lease := leases.Lease{ID: "criserver-" + rand.Text()}
	b.mu.Lock()
	b.leases[lease.ID] = struct{}{}
	b.mu.Unlock()
	ctx = b.api.Scope(ctx)
	defer func() {
		ctx, cancel := detach(ctx)
		defer cancel()
		_ = b.api.LeasesService().Delete(ctx, lease)
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.leases, lease.ID)
	}()
	_, err := b.api.LeasesService().Create(ctx, leases.WithID(lease.ID),
		leases.WithLabel(backend.LabelOwner, b.options.Owner), leases.WithExpiration(7*24*time.Hour))
	if err != nil {
		return containerdapi.Failure("take a lease", err)
	}
	return work(leases.WithLease(ctx, lease.ID))
}

// sweep frees what calls were holding when we were killed or lost the daemon.
func (b *Backend) sweep(ctx context.Context) {
	_, err := b.scratchDir()
	if err == nil {
		err = b.sweepLeases(ctx)
	}
	if err != nil && ctx.Err() == nil {
		logrus.WithError(err).Warn("Could not free what an earlier run left in containerd")
	}
}

func (b *Backend) sweepLeases(ctx context.Context) error {
	ours, err := b.api.LeasesService().List(ctx, b.ownerFilter())
	if err != nil {
		return fmt.Errorf("list leases: %w", err)
	}
	for _, lease := range ours {
		b.mu.Lock()
		_, inUse := b.leases[lease.ID]
		b.mu.Unlock()
		if inUse {
			continue
		}
		if err := containerdapi.IgnoreNotFound(b.api.LeasesService().Delete(ctx, lease)); err != nil {
			return fmt.Errorf("delete lease %s: %w", lease.ID, err)
		}
	}
	return nil
}
