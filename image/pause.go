package image

import (
	"context"
	"errors"
	"slices"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// Pause returns the pause image, and pulls it if it is absent. The store is asked each time, because anyone may remove it.
func (s *Service) Pause(ctx context.Context, handler string) (*backend.Image, error) {
	return guarded(ctx, s, func(ctx context.Context) (*backend.Image, error) {
		image, _, err := s.findPause(ctx)
		if err == nil || errclass.NotFound.Ignore(err) != nil || s.pause.reference == "" {
			return image, err
		}
		return s.pull(ctx, s.newPullKey(s.pause, handler))
	})
}

// PauseName names the image that the next pause container would run. It pulls nothing. If the daemon
// cannot be asked, it gives the configured name.
func (s *Service) PauseName(ctx context.Context) string {
	if s.formerPause == (name{}) {
		return s.pause.text
	}
	inUse, err := guarded(ctx, s, func(ctx context.Context) (name, error) {
		_, inUse, err := s.findPause(ctx)
		return inUse, err
	})
	if err != nil {
		return s.pause.text
	}
	return inUse.text
}

// findPause takes the former default before any pull is tried: on a node with no route to the registry,
// a pull can hang for minutes.
func (s *Service) findPause(ctx context.Context) (*backend.Image, name, error) {
	image, err := s.find(ctx, s.pause)
	if errors.Is(err, errclass.NotFound) {
		if former, err := s.find(ctx, s.formerPause); !errors.Is(err, errclass.NotFound) {
			return former, s.formerPause, err
		}
	}
	return image, s.pause, err
}

// pauseAmong makes findPause's choice from a list of all images.
func (s *Service) pauseAmong(images []*backend.Image) name {
	if slices.ContainsFunc(images, s.pause.matches) {
		return s.pause
	}
	return s.formerPause
}
