package runtime

import (
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
)

// warnOfPlugin names what containerd's own CRI plugin breaks, when it is first found to be on.
func (s *Service) warnOfPlugin(facts *backend.Facts) {
	if !facts.PluginOn || s.daemon.Facts().PluginOn {
		return
	}
	for _, hazard := range backend.PluginHazards(s.traits.JoinsByPath, s.plugins != nil) {
		logrus.WithField("fix", backend.PluginFix).Warn(hazard)
	}
}
