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
	log := logrus.WithField("fix", backend.PluginFix)
	log.Warn(backend.PluginBlindsAgents)
	if s.traits.JoinsByPath {
		log.Warn(backend.PluginHidesNetwork)
	}
	if s.plugins != nil {
		log.Warn(backend.PluginTakesNRI)
	}
}
