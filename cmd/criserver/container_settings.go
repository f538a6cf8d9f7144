package main

import (
	"github.com/criserver/criserver/internal/config"
	"github.com/criserver/criserver/internal/spec"
	"github.com/criserver/criserver/internal/spec/confine"
)

// containerSettings returns what applies to every container.
func containerSettings(settings *config.Config) spec.Settings {
	return spec.Settings{
		Rlimits:            settings.Rlimits(),
		DeviceOwnership:    settings.DeviceOwnershipFromSecurityContext,
		IgnoreImageVolumes: settings.IgnoreImageVolumes,
		SELinux:            confine.SELinuxMode(settings.SELinux),
	}
}
