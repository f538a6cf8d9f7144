package testbed

import (
	"slices"
	"strings"
)

// FormerPauseImage has the name of the default pause image of earlier releases.
const FormerPauseImage = "registry.k8s.io/pause:3.10"

// ReconfigureWithDefaultPause is Reconfigure without the flag by which the testbed names the pause image.
func (s *Server) ReconfigureWithDefaultPause(flags ...string) {
	s.Client.t.Helper()
	next := s.server.launchWith(flags)
	next.command = slices.DeleteFunc(next.command, func(flag string) bool { return strings.HasPrefix(flag, "--pod-infra-container-image=") })
	s.relaunch(next)
	s.waitReadyIfPossible()
}
