package check

import (
	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/config"
)

// unpacking says, for each snapshotter in use, who unpacks the layers of a pull.
func (r *Report) unpacking(settings *config.Config, facts *backend.Facts) {
	const check = "unpack"
	if settings.Backend == config.Docker {
		r.ok(check, "Docker downloads and unpacks images itself")
		return
	}
	said := map[string]bool{}
	for _, handler := range facts.Handlers {
		snapshotter := handler.Runtime.Snapshotter
		if said[snapshotter] {
			continue
		}
		said[snapshotter] = true
		switch {
		case handler.Unpack == backend.UnpackSideBySide:
			r.ok(check, "%s: criserver unpacks layers while they arrive, %d at once", snapshotter, settings.Pulls.Unpacks)
		case handler.Unpack == backend.UnpackInOrder:
			r.ok(check, "%s: criserver unpacks layers while they arrive, but one at a time, since this containerd cannot rebase a snapshot", snapshotter)
		case settings.Pulls.Unpacks == 0:
			r.ok(check, "%s: containerd unpacks each layer after its download, since max-concurrent-unpacks is 0", snapshotter)
		default:
			r.ok(check, "%s: containerd unpacks each layer after its download, since criserver does that only for overlayfs, outside a user namespace", snapshotter)
		}
	}
}
