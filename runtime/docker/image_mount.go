package docker

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/docker/docker/api/types/mount"
	"github.com/docker/docker/api/types/versions"
	"golang.org/x/sys/unix"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
)

const (
	// shortIDDigits is the length of the IDs that Docker itself shows.
	shortIDDigits = 12
	// layerNameRoom is what Docker 29.0 leaves for an image mount's source and target. It names a
	// directory after them and the container's ID, in hex.
	layerNameRoom = unix.NAME_MAX/2 - 64 - len(",src=") - len(",dst=")
)

func (b *Backend) imageMount(ctx context.Context, d *daemon, m *runtimeapi.Mount) (mount.Mount, error) {
	translated := mount.Mount{Type: mount.TypeImage, Source: m.GetImage().GetImage(), Target: m.GetContainerPath(), ReadOnly: true}
	if !d.has(apiImageMounts) {
		return translated, d.tooOld("image (an image volume)", "Docker 28")
	}
	if len(m.GetMountOptions()) > 0 {
		return translated, unsupported("mount_options", "Docker takes no options for an image volume")
	}
	subPath := path.Clean(m.GetImageSubPath())
	if subPath == "." {
		return translated, nil
	}
	// Docker would notice a missing sub-path only at the start.
	err := b.withScratch(ctx, d, translated.Source, func(id string) error {
		resolved, _, err := d.resolvePath(ctx, id, "/"+subPath)
		if errors.Is(err, errclass.NotFound) {
			return errclass.Invalid.Errorf("image_sub_path %q does not exist in the image", m.GetImageSubPath())
		}
		if resolved = strings.TrimPrefix(resolved, "/"); resolved != "" {
			translated.ImageOptions = &mount.ImageOptions{Subpath: resolved}
		}
		return err
	})
	return translated, err
}

// spellsOutLayerNames is true from Docker 29.0.0 to 29.1.3, where the name of an image mount's layer
// can be too long for a directory (https://github.com/moby/moby/pull/51827).
func (d *daemon) spellsOutLayerNames() bool {
	return d.newestVersion == apiDocker29 && d.releasedBefore("29.1.4")
}

// releasedBefore compares the daemon's own version, for a change that came with no new API version.
func (d *daemon) releasedBefore(version string) bool {
	own := strings.TrimPrefix(d.info.ServerVersion, "v")
	if suffix := strings.IndexAny(own, "-+~"); suffix >= 0 {
		own = own[:suffix]
	}
	return versions.LessThan(own, version)
}

// imageSource spells an image's ID so that Docker can name the mount's layer after it. Docker 28 uses
// nothing else of the mount for that name, so two mounts of one image collide
// (https://github.com/moby/moby/issues/50122). Each further mount therefore takes a shorter prefix of
// the ID. That is safe, because Docker refuses a prefix that two images share.
func (d *daemon) imageSource(m mount.Mount, earlier []mount.Mount) (string, error) {
	_, digits, _ := strings.Cut(m.Source, ":")
	if d.spellsOutLayerNames() {
		room := layerNameRoom - len(m.Target)
		if room < shortIDDigits {
			return "", d.tooOld(fmt.Sprintf("image (an image volume at a path of more than %d bytes)", layerNameRoom-shortIDDigits), "Docker 29.1.4")
		}
		return digits[:min(room, len(digits))], nil
	}
	if !versions.LessThan(d.newestVersion, apiDocker29) {
		return m.Source, nil
	}
	for source := m.Source; len(digits) >= shortIDDigits; source, digits = digits, digits[:len(digits)-1] {
		if !slices.ContainsFunc(earlier, func(other mount.Mount) bool { return other.Source == source }) {
			return source, nil
		}
	}
	return "", errclass.Unsupported.Errorf("image: Docker %s cannot mount one image so many times in a container; use Docker 29.1.4", d.info.ServerVersion)
}
