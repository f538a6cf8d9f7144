package docker

import (
	"cmp"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/crilog"
	"github.com/criserver/criserver/internal/dockerinspect"
)

// Spool implements backend.Containers. The core reads the json-file driver's file itself, because the
// logs API cannot resume at an exact line, and does not work while dockerd is away.
func (b *Backend) Spool(ref backend.Ref) crilog.Source {
	root := defaultDataRoot
	if d := b.current.Load(); d != nil {
		root = d.info.DockerRootDir
	}
	return crilog.Source{JSONFile: dockerinspect.JSONLog(cmp.Or(loadInfo(ref).DataRoot, root), ref.ID)}
}
