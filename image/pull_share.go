package image

import (
	"context"
	"fmt"
	"runtime/debug"
	"sync"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/tracing"
)

// pullKey holds the credentials, so that no caller gets an image by another's login.
type pullKey struct {
	reference, repository string
	isPause               bool
	handler               string
	// credentials are the request's. server, if set, is the one host that they are for.
	credentials backend.Credentials
	server      string
	registries  *registries
}

// pulls lets callers share a download, which goes on for as long as any of them waits.
// singleflight counts no waiters, so it could not cancel a download that every caller has left.
type pulls struct {
	mu     sync.Mutex
	active map[pullKey]*sharedPull
}

type downloadFunc func(context.Context, pullKey) (*backend.Image, error)

type sharedPull struct {
	waiters int
	cancel  context.CancelFunc
	done    chan struct{}
	image   *backend.Image
	err     error
}

func (p *pulls) share(ctx context.Context, key pullKey, download downloadFunc) (*backend.Image, error) {
	p.mu.Lock()
	shared := p.active[key]
	if shared == nil {
		// containerd's library would put each URL in a span, and a registry redirects to signed ones
		// (core/remotes/docker/resolver.go in containerd).
		shared = p.start(tracing.Without(context.WithoutCancel(ctx)), key, download)
	}
	shared.waiters++
	p.mu.Unlock()

	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if shared.waiters--; shared.waiters == 0 {
			shared.cancel()
			p.forget(key, shared)
		}
	}()
	select {
	case <-shared.done:
		return shared.image, shared.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (p *pulls) start(ctx context.Context, key pullKey, download downloadFunc) *sharedPull {
	shared := &sharedPull{done: make(chan struct{})}
	ctx, shared.cancel = context.WithCancel(ctx)
	if p.active == nil {
		p.active = map[pullKey]*sharedPull{}
	}
	p.active[key] = shared
	go func() {
		defer func() {
			// This goroutine is outside the RPC's recovery, and it parses what a registry sends.
			if fault := recover(); fault != nil {
				logrus.WithField("image", key.reference).Errorf("a pull panicked: %v\n%s", fault, debug.Stack())
				shared.err = fmt.Errorf("internal error: %v", fault)
			}
			p.mu.Lock()
			defer p.mu.Unlock()
			p.forget(key, shared)
			close(shared.done)
		}()
		shared.image, shared.err = download(ctx, key)
	}()
	return shared
}

// forget makes the next caller start a new download. A newer download under the same key is left alone.
func (p *pulls) forget(key pullKey, shared *sharedPull) {
	if p.active[key] == shared {
		delete(p.active, key)
	}
}
