package main

import (
	"context"
	"fmt"
	"os"
	"reflect"
	"strings"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/config"
)

// reloadOn reads the configuration again at each signal, until ctx ends.
func (s *server) reloadOn(ctx context.Context, signals <-chan os.Signal) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-signals:
		}
		err := s.reload(ctx)
		s.metrics.ConfigLoaded(err == nil)
		if err != nil {
			logrus.WithError(err).Error("The configuration was not reloaded, and the former one stays in effect")
		} else {
			logrus.Info("Reloaded the configuration")
		}
	}
}

// reload applies all of the settings that can change, or none of them.
func (s *server) reload(ctx context.Context) error {
	next, err := s.loader.Load()
	if err != nil {
		return err
	}
	former := s.effective.Load()
	if next.Backend != former.Backend {
		// The handlers were checked for the other backend.
		return fmt.Errorf("backend is now %s, and changing it takes a restart", next.Backend)
	}
	effective, needRestart := former.Reloaded(next)
	if err := s.apply(ctx, effective); err != nil {
		return err
	}
	s.effective.Store(effective)
	for _, warning := range effective.Warnings {
		logrus.Warn(warning)
	}
	if len(needRestart) > 0 {
		logrus.Warnf("Restart criserver to apply the change of %s", strings.Join(needRestart, ", "))
	}
	return nil
}

// apply takes the handlers after every other check, since only the daemon can refuse them. Load has checked what the later steps parse.
func (s *server) apply(ctx context.Context, settings *config.Config) error {
	registries := registrySettings(settings)
	if err := registries.Faults(ctx); err != nil {
		if !reflect.DeepEqual(registries, registrySettings(s.effective.Load())) {
			return err
		}
		// Pulls read that file already, so to refuse would only hold up the other changes.
		warnOfRegistries(err)
	}
	if err := s.applyHandlers(ctx, settings); err != nil {
		return err
	}
	if err := s.images.SetRegistries(registries); err != nil {
		return err
	}
	return setLogLevel(settings)
}
