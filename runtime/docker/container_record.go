package docker

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"path/filepath"

	"github.com/docker/docker/api/types/container"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/crilog"
	"github.com/criserver/criserver/internal/host/cgroup"
	"github.com/criserver/criserver/internal/state"
)

const recordNote state.JSONFile[record] = "docker.json"

// record is what we keep of a container beside Docker's own state. It is stored state:
// fields may be added, never changed.
type record struct {
	// DataRoot leads to the spool while the daemon is away.
	DataRoot string `json:"dataRoot"`
	// CgroupParent is a path, or with Systemd a slice's name.
	CgroupParent string `json:"cgroupParent"`
	Systemd      bool   `json:"systemd,omitempty"`
	Pause        bool   `json:"pause,omitempty"`
	// ShimGroup is empty where each container has a shim of its own.
	ShimGroup string `json:"shimGroup,omitempty"`
	// CgroupFiles are the limits that the Engine API cannot express, by file name.
	CgroupFiles map[string]string `json:"cgroupFiles,omitempty"`
}

func (d *daemon) newRecord(request *container.CreateRequest) record {
	return record{
		DataRoot:     d.info.DockerRootDir,
		CgroupParent: request.HostConfig.CgroupParent,
		Systemd:      d.info.CgroupDriver == backend.Systemd,
		Pause:        request.Labels[labelType] == typePause,
		ShimGroup:    request.HostConfig.Annotations[annotationShimGroup],
	}
}

// loadRecord returns the zero record for one that is lost.
func loadRecord(ref backend.Ref) record {
	if saved := recordNote.Load(ref.Dir); saved != nil {
		return *saved
	}
	return record{}
}

func (r record) save(ref backend.Ref) error {
	if err := recordNote.Save(ref.Dir, r); err != nil {
		return fmt.Errorf("save the container's record: %w", err)
	}
	return nil
}

// Cgroup says where Docker puts the container. It does not ask the daemon.
func (*Backend) Cgroup(_ context.Context, ref backend.Ref) (backend.Cgroup, error) {
	saved := loadRecord(ref)
	return backend.Cgroup{Path: saved.cgroupPath(ref.ID), Scope: saved.Systemd}, nil
}

// cgroupPath returns where Docker puts the container, or "" if that is not known.
func (r record) cgroupPath(id string) string {
	if r.CgroupParent == "" || id == "" {
		return ""
	}
	if !r.Systemd {
		return path.Join(r.CgroupParent, id)
	}
	parent, err := cgroup.ExpandSlice(r.CgroupParent)
	if err != nil {
		return ""
	}
	return path.Join(parent, "docker-"+id+".scope")
}

// Spool says where Docker's json-file driver writes the container's output.
func (b *Backend) Spool(ref backend.Ref) crilog.Source {
	root := defaultDataRoot
	if d := b.current.Load(); d != nil {
		root = d.info.DockerRootDir
	}
	return crilog.Source{JSONFile: filepath.Join(cmp.Or(loadRecord(ref).DataRoot, root), "containers", ref.ID, ref.ID+"-json.log")}
}
