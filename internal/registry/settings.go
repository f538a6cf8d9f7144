// Package registry reads the node's files about image registries: logins in Docker's config.json, and
// endpoints in containerd's hosts.toml. Each is read anew for each pull, so an edit needs no reload.
package registry

import (
	"context"
	"errors"
	"fmt"
)

// ErrMalformed marks a file that was read, but does not parse.
var ErrMalformed = errors.New("does not parse")

// Settings are those of pulls and pinning that can change while the server runs.
type Settings struct {
	// PauseLogins is the file of logins for the pause image, and GlobalLogins that for any image. Either may be empty.
	PauseLogins, GlobalLogins string
	// HostsDirs hold a directory for each registry, in containerd's layout.
	HostsDirs []string
	// Pinned are image names, or prefixes that end in *.
	Pinned        []string
	DiscardLayers bool
}

// Faults names every file that a pull could not use.
func (s Settings) Faults(ctx context.Context) error {
	var faults []error
	for _, file := range []struct{ key, path string }{{"image-credentials-file", s.PauseLogins}, {"global-credentials-file", s.GlobalLogins}} {
		if file.path == "" {
			continue
		}
		if _, err := ReadLogins(file.path); err != nil {
			faults = append(faults, fmt.Errorf("%s: %w", file.key, err))
		}
	}
	for _, dir := range ListHostDirs(ctx, s.HostsDirs) {
		if dir.Err != nil {
			faults = append(faults, fmt.Errorf("containerd-hosts-dir: %w", dir.Err))
		}
	}
	return errors.Join(faults...)
}
