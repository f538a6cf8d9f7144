package image

import (
	"context"
	"fmt"
	"runtime/debug"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// PullImage pulls an image and returns its ID.
func (s *Service) PullImage(ctx context.Context, request *runtimeapi.PullImageRequest) (*runtimeapi.PullImageResponse, error) {
	wanted, err := parseName(request.GetImage().GetImage())
	if err != nil {
		return nil, err
	}
	if wanted.reference == "" {
		return nil, errclass.Invalid.Errorf("image %q is an ID, and only a reference can be pulled", wanted.text)
	}
	key := pullKey{reference: wanted.reference, handler: request.GetImage().GetRuntimeHandler()}
	if err := s.checkHandler(key.handler); err != nil {
		return nil, err
	}
	if key.credentials, err = credentialsOf(request.GetAuth()); err != nil {
		return nil, err
	}
	var note string
	if server := registryHost(request.GetAuth().GetServerAddress()); server != "" && server != registryHost(wanted.registry) {
		key.credentials = backend.Credentials{}
		note = fmt.Sprintf(" (the login was not sent, because auth.server_address names %q)", server)
	}

	image, err := guarded(ctx, s, func(ctx context.Context) (*backend.Image, error) {
		if key.reference == s.pause.reference && key.credentials == (backend.Credentials{}) {
			// kubeadm pulls the pause image this way, ahead of the first pod.
			return s.pullPause(ctx, key.handler)
		}
		image, err := s.pull(ctx, key)
		if err != nil {
			return nil, fmt.Errorf("pull %s: %w%s", key.reference, err, note)
		}
		return image, nil
	})
	if err != nil {
		return nil, err
	}
	return &runtimeapi.PullImageResponse{ImageRef: image.ID}, nil
}

// Pause returns the pause image, and pulls it if it is absent. The store is asked each time, because anyone may remove it.
func (s *Service) Pause(ctx context.Context, handler string) (*backend.Image, error) {
	return guarded(ctx, s, func(ctx context.Context) (*backend.Image, error) {
		image, err := s.find(ctx, s.pause)
		if err == nil || errclass.NotFound.Ignore(err) != nil || s.pause.reference == "" {
			return image, err
		}
		return s.pullPause(ctx, handler)
	})
}

func (s *Service) pullPause(ctx context.Context, handler string) (*backend.Image, error) {
	credentials, err := fileCredentials(ctx, s.options.CredentialsFile, s.pause.registry)
	if err != nil {
		return nil, errclass.WrongState.Errorf("pull the pause image %s: %w", s.pause.reference, err)
	}
	image, err := s.pull(ctx, pullKey{s.pause.reference, handler, credentials})
	if err == nil {
		return image, nil
	}
	advice := " (--pod-infra-container-image names it; if its registry needs a login, put one in --image-credentials-file)"
	switch {
	case ctx.Err() != nil, s.options.Link.Err() != nil:
		advice = ""
	case credentials != backend.Credentials{}:
		advice = fmt.Sprintf(" (--pod-infra-container-image names it; the login came from --image-credentials-file %s)", s.options.CredentialsFile)
	}
	return nil, fmt.Errorf("pull the pause image %s: %w%s", s.pause.reference, err, advice)
}

// pull is for a guarded call. If the connection breaks, every caller leaves, and that ends the download.
func (s *Service) pull(ctx context.Context, key pullKey) (*backend.Image, error) {
	return s.pulls.share(ctx, key, func(ctx context.Context) (*backend.Image, error) {
		started := time.Now()
		image, err := s.download(ctx, key)
		s.options.ObservePull(time.Since(started), err)
		if err == nil {
			s.usage.set(image.ID, image.Size)
			logrus.WithFields(logrus.Fields{"image": key.reference, "id": image.ID, "took": time.Since(started).Round(time.Millisecond)}).Info("pulled an image")
		}
		return image, err
	})
}

func (s *Service) download(ctx context.Context, key pullKey) (*backend.Image, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	progress := func(bool) {}
	if limit := s.options.StallTimeout; limit > 0 {
		silence := &silence{since: time.Now()}
		progress = silence.end
		go func() {
			if s.awaitStall(ctx, silence, limit) {
				cancel(errclass.Timeout.Errorf("the download stalled: the registry sent nothing for %s (--image-pull-progress-deadline)", limit))
			}
		}()
	}
	image, err := s.options.Store.Pull(ctx, backend.Pull{Reference: key.reference, Credentials: key.credentials, Handler: key.handler, Progress: progress})
	if err != nil && ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return image, redact(err, key.credentials)
}

// pullKey holds the credentials, so that no caller gets an image by another's login.
type pullKey struct {
	reference   string
	handler     string
	credentials backend.Credentials
}

// pulls lets callers share a download, which goes on for as long as any of them waits.
type pulls struct {
	mu     sync.Mutex
	active map[pullKey]*sharedPull
}

type sharedPull struct {
	waiters int
	cancel  context.CancelFunc
	done    chan struct{}
	image   *backend.Image
	err     error
}

func (p *pulls) share(ctx context.Context, key pullKey, download func(context.Context) (*backend.Image, error)) (*backend.Image, error) {
	p.mu.Lock()
	shared := p.active[key]
	if shared == nil {
		shared = p.start(context.WithoutCancel(ctx), key, download)
	}
	shared.waiters++
	p.mu.Unlock()

	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if shared.waiters--; shared.waiters == 0 {
			shared.cancel()
			p.retire(key, shared)
		}
	}()
	select {
	case <-shared.done:
		return shared.image, shared.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (p *pulls) start(ctx context.Context, key pullKey, download func(context.Context) (*backend.Image, error)) *sharedPull {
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
			p.retire(key, shared)
			close(shared.done)
		}()
		shared.image, shared.err = download(ctx)
	}()
	return shared
}

// retire makes the next caller start afresh.
func (p *pulls) retire(key pullKey, shared *sharedPull) {
	if p.active[key] == shared {
		delete(p.active, key)
	}
}
