package image

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sirupsen/logrus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/registry"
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
	key := s.newPullKey(wanted, request.GetImage().GetRuntimeHandler())
	if err := s.checkHandler(key.handler); err != nil {
		return nil, err
	}
	if key.credentials, err = credentialsOf(request.GetAuth()); err != nil {
		return nil, err
	}
	key.server = registry.Host(request.GetAuth().GetServerAddress())
	image, err := guarded(ctx, s, func(ctx context.Context) (*backend.Image, error) { return s.pull(ctx, key) })
	if err != nil {
		return nil, err
	}
	return &runtimeapi.PullImageResponse{ImageRef: image.ID}, nil
}

func (s *Service) newPullKey(wanted name, handler string) pullKey {
	return pullKey{
		reference: wanted.reference, repository: wanted.repository, handler: handler, registries: s.registries.Load(),
		// kubeadm pulls the pause image too, with no login, ahead of the first pod.
		isPause: wanted.reference == s.pause.reference || wanted.reference == s.formerPause.reference,
	}
}

// pull must be called inside guarded. If the daemon's connection breaks, that cancels every caller, which ends the download.
func (s *Service) pull(ctx context.Context, key pullKey) (*backend.Image, error) {
	image, err := s.pulls.share(ctx, key, s.downloadAndRecord)
	switch {
	case err == nil:
		return image, nil
	case !key.isPause:
		return nil, fmt.Errorf("pull %s: %w", key.reference, err)
	case ctx.Err() != nil, s.options.Link.Err() != nil:
		return nil, fmt.Errorf("pull the pause image %s: %w", key.reference, err)
	}
	return nil, fmt.Errorf("pull the pause image %s: %w (--pod-infra-container-image names it, and a login for it goes in --image-credentials-file)", key.reference, err)
}

func (s *Service) downloadAndRecord(ctx context.Context, key pullKey) (*backend.Image, error) {
	started := time.Now()
	meter := newMeter(s.options.ObservePullStage)
	image, err := s.download(ctx, key, meter)
	stages := meter.report()
	s.options.ObservePull(time.Since(started), err)
	if err == nil {
		s.countPulled(ctx, image)
		logrus.WithFields(stages).WithFields(logrus.Fields{"image": key.reference, "id": image.ID, "took": time.Since(started).Round(time.Millisecond)}).Info("pulled an image")
	}
	return image, err
}

func (s *Service) download(ctx context.Context, key pullKey, meter *meter) (*backend.Image, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go meter.logProgress(ctx, key.reference)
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
	logins := &pullLogins{key: key, helperTimeout: s.options.StallTimeout}
	image, err := s.options.Store.Pull(ctx, backend.Pull{
		Reference: key.reference, Handler: key.handler, Login: logins.forHost, Progress: progress, Meter: meter,
		HostsDirs: key.registries.HostsDirs, DiscardLayers: key.registries.DiscardLayers,
	})
	if err == nil {
		return image, nil
	}
	if ctx.Err() != nil {
		// Behind a firewall, a mirror's refusal is followed by the registry's silence.
		answers, answered := errors.AsType[backend.EndpointsError](err)
		if err = context.Cause(ctx); answered {
			err = fmt.Errorf("%w: %w", err, answers)
		}
	}
	return nil, logins.explain(err)
}
