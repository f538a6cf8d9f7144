package image

import (
	"fmt"
	"slices"
	"strings"

	"github.com/distribution/reference"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/registry"
)

// registries are replaced, never changed. A pull keeps those that it began with.
type registries struct {
	registry.Settings
	pinnedNames    []name
	pinnedPrefixes []string
}

// SetRegistries replaces the settings, and Options.CredentialsFile with them. On error nothing changes.
func (s *Service) SetRegistries(settings registry.Settings) error {
	next := &registries{Settings: settings}
	for _, pattern := range settings.Pinned {
		if prefix, isPrefix := strings.CutSuffix(pattern, "*"); isPrefix {
			next.pinnedPrefixes = append(next.pinnedPrefixes, prefix)
			continue
		}
		pinned, err := parseName(pattern)
		if err != nil {
			return fmt.Errorf("pinned-images: %w", err)
		}
		next.pinnedNames = append(next.pinnedNames, pinned)
	}
	s.registries.Store(next)
	return nil
}

func (r *registries) pins(image *backend.Image) bool {
	return slices.ContainsFunc(r.pinnedNames, func(pinned name) bool { return pinned.matches(image) }) ||
		slices.ContainsFunc(image.RepoTags, r.hasPinnedPrefix) || slices.ContainsFunc(image.RepoDigests, r.hasPinnedPrefix)
}

// hasPinnedPrefix also tries the short spellings of a name on Docker Hub, since a prefix cannot be qualified as a name can.
func (r *registries) hasPinnedPrefix(qualified string) bool {
	if len(r.pinnedPrefixes) == 0 {
		return false
	}
	spellings := []string{qualified}
	if named, err := reference.ParseNormalizedNamed(qualified); err == nil && reference.Domain(named) == "docker.io" {
		short := reference.FamiliarString(named)
		spellings = append(spellings, short, "docker.io/"+short, strings.TrimPrefix(qualified, "docker.io/"))
	}
	return slices.ContainsFunc(r.pinnedPrefixes, func(prefix string) bool {
		return slices.ContainsFunc(spellings, func(spelling string) bool { return strings.HasPrefix(spelling, prefix) })
	})
}
