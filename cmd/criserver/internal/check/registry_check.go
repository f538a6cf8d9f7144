package check

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/distribution/reference"

	"github.com/criserver/criserver/internal/config"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/registry"
)

func (r *Report) registries(ctx context.Context, node Node) {
	r.logins(node, "image-credentials-file", node.Config.CredentialsFile)
	r.logins(node, "global-credentials-file", node.Config.GlobalCredentialsFile)
	if node.Config.Backend == config.Containerd {
		r.hostDirs(ctx, node)
		r.discardedLayers(node.Config)
	}
}

func (r *Report) logins(node Node, key, path string) {
	const check = "logins"
	if path == "" {
		return
	}
	logins, err := registry.ReadLogins(filepath.Join(node.Root, path))
	switch {
	case errors.Is(err, registry.ErrMalformed):
		r.add(check, Error, "Correct the file, or write it again with docker login.", "%s: %v", key, err)
	case err != nil:
		r.add(check, Warning, "Create the file, or unset "+key+".", "%s cannot be read: %v", key, err)
	case len(logins.Hosts()) == 0:
		r.add(check, Warning, `List the logins under "auths", as docker login does.`, "%s: %s has no login", key, path)
	default:
		r.ok(check, "%s has logins for %s", key, strings.Join(logins.Hosts(), ", "))
	}
}

func (r *Report) hostDirs(ctx context.Context, node Node) {
	const check = "registry-hosts"
	var roots []string
	for _, root := range node.Config.ContainerdHostsDirs {
		roots = append(roots, filepath.Join(node.Root, root))
		if !node.exists(root) && !slices.Contains(config.Default().ContainerdHostsDirs, root) {
			r.add(check, Warning, "Create it, or correct containerd-hosts-dir.", "%s does not exist", root)
		}
	}
	for _, dir := range registry.ListHostDirs(ctx, roots) {
		switch {
		case dir.Err == nil:
			r.ok(check, "%s: pulls try %s", dir.Path, strings.Join(dir.Endpoints, ", then "))
		case errors.Is(dir.Err, fs.ErrPermission):
			r.add(check, Warning, "Run this as root.", "%v", dir.Err)
		case errors.Is(dir.Err, registry.ErrMalformed):
			r.add(check, Error, "Correct the file. Until then pulls ignore it, and go to the registry itself.", "%v", dir.Err)
		default:
			r.add(check, Error, "Correct the directory. Until then pulls from that registry fail.", "%v", dir.Err)
		}
	}
}

func (r *Report) discardedLayers(settings *config.Config) {
	const check = "discard-layers"
	if !settings.DiscardUnpackedLayers {
		return
	}
	usual := cmp.Or(settings.ContainerdSnapshotter, "overlayfs")
	for _, name := range slices.Sorted(maps.Keys(settings.RuntimeHandlers)) {
		if own := cmp.Or(settings.RuntimeHandlers[name].Snapshotter, usual); own != usual {
			r.add(check, Warning, "Unset discard-unpacked-layers, or give all handlers one snapshotter.",
				"compressed layers are kept all the same, because handler %s unpacks them again for snapshotter %s", name, own)
			return
		}
	}
	r.ok(check, "compressed layers are dropped once they are unpacked")
}

// pinnedImages looks for the whole names, which catches a mistyped one.
func (r *Report) pinnedImages(ctx context.Context, node Node) {
	const check = "pinned-images"
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	for _, name := range node.Config.PinnedImages {
		if prefix, isPrefix := strings.CutSuffix(name, "*"); isPrefix {
			r.ok(check, "names that start with %q are pinned", prefix)
			continue
		}
		if named, err := reference.ParseDockerRef(name); err == nil && !strings.HasPrefix(name, "sha256:") {
			name = named.String()
		}
		switch _, err := node.Daemon.Image(ctx, name); {
		case err == nil:
			r.ok(check, "%s is present and pinned", name)
		case errors.Is(err, errclass.NotFound):
			r.add(check, Note, "", "%s is absent: it is pinned once something pulls it", name)
		default:
			r.add(check, Warning, "See the daemon's log.", "%s cannot be looked up: %v", name, err)
		}
	}
}
