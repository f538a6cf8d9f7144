package main

import (
	"context"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/config"
	"github.com/criserver/criserver/internal/registry"
)

func registrySettings(settings *config.Config) registry.Settings {
	registries := registry.Settings{
		PauseLogins:  settings.CredentialsFile,
		GlobalLogins: settings.GlobalCredentialsFile,
		Pinned:       settings.PinnedImages,
	}
	if settings.Backend == config.Containerd {
		registries.HostsDirs, registries.DiscardLayers = settings.ContainerdHostsDirs, settings.DiscardUnpackedLayers
	}
	return registries
}

// startRegistries only warns of a bad file: the node's running pods need their server, and each pull reads the files again.
func (s *server) startRegistries(ctx context.Context) error {
	registries := registrySettings(s.settings)
	if err := registries.Faults(ctx); err != nil {
		warnOfRegistries(err)
	}
	return s.images.SetRegistries(registries)
}

func warnOfRegistries(faults error) {
	logrus.WithError(faults).Warn("A file about registries cannot be used")
}
