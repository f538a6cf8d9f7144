package image

import (
	"context"
	"fmt"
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
	var hint string
	if server := registryHost(request.GetAuth().GetServerAddress()); server != "" && server != registryHost(wanted.registry) {
		key.credentials = backend.Credentials{}
		hint = fmt.Sprintf(" (the login was not sent, because auth.server_address names %q)", server)
	}
	image, err := guarded(ctx, s, func(ctx context.Context) (*backend.Image, error) { return s.pullRequested(ctx, key, hint) })
	if err != nil {
		return nil, err
	}
	return &runtimeapi.PullImageResponse{ImageRef: image.ID}, nil
}

func (s *Service) pullRequested(ctx context.Context, key pullKey, hint string) (*backend.Image, error) {
	for _, pause := range []name{s.pause, s.formerPause} {
		if key.reference == pause.reference && key.credentials == (backend.Credentials{}) {
			// kubeadm pulls the pause image with no login, ahead of the first pod. Use the one in the credentials file.
			return s.pullPause(ctx, pause, key.handler)
		}
	}
	image, err := s.pull(ctx, key)
	if err != nil {
		return nil, fmt.Errorf("pull %s: %w%s", key.reference, err, hint)
	}
	return image, nil
}

// pull must be called inside guarded. If the daemon's connection breaks, that cancels every caller, which ends the download.
func (s *Service) pull(ctx context.Context, key pullKey) (*backend.Image, error) {
	return s.pulls.share(ctx, key, s.downloadAndRecord)
}

func (s *Service) downloadAndRecord(ctx context.Context, key pullKey) (*backend.Image, error) {
	started := time.Now()
	image, err := s.download(ctx, key)
	s.options.ObservePull(time.Since(started), err)
	if err == nil {
		s.usage.set(image.ID, image.Size)
		logrus.WithFields(logrus.Fields{"image": key.reference, "id": image.ID, "took": time.Since(started).Round(time.Millisecond)}).Info("pulled an image")
	}
	return image, err
}

func (s *Service) download(ctx context.Context, key pullKey) (*backend.Image, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	progress := func(bool) {}
	if limit := s.options.StallTimeout; limit > 0 {
		last := &lastProgress{since: time.Now()}
		progress = last.report
		go func() {
			if s.awaitStall(ctx, last, limit) {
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
