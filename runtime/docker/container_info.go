package docker

import (
	"fmt"

	"github.com/docker/docker/api/types/container"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/cgroup"
	"github.com/criserver/criserver/internal/state"
)

const infoFile state.JSONFile[containerInfo] = "docker.json"

// A containerInfo is what we keep of a container beside Docker's own state. It is stored state:
// fields may be added, never changed.
type containerInfo struct {
	// DataRoot leads to the spool while the daemon is away.
	DataRoot string `json:"dataRoot"`
	// CgroupParent is a path, or with Systemd a slice's name.
	CgroupParent string `json:"cgroupParent"`
	Systemd      bool   `json:"systemd,omitempty"`
	Pause        bool   `json:"pause,omitempty"`
	// ShortSeccomp marks a pause container that has pauseprogram.Seccomp in place of Docker's default.
	ShortSeccomp bool `json:"shortSeccomp,omitempty"`
	// ShimGroup is empty where each container has a shim of its own.
	ShimGroup string `json:"shimGroup,omitempty"`
	// CgroupFiles are the limits that the Engine API cannot express, by file name.
	CgroupFiles cgroup.Settings `json:"cgroupFiles,omitempty"`
}

func (d *daemon) newInfo(request *container.CreateRequest) containerInfo {
	return containerInfo{
		DataRoot:     d.info.DockerRootDir,
		CgroupParent: request.HostConfig.CgroupParent,
		Systemd:      d.info.CgroupDriver == backend.Systemd,
		Pause:        request.Labels[labelType] == typePause,
		ShimGroup:    request.HostConfig.Annotations[annotationShimGroup],
	}
}

// loadInfo returns the zero value for one that is lost.
func loadInfo(ref backend.Ref) containerInfo {
	if saved := infoFile.Load(ref.Dir); saved != nil {
		return *saved
	}
	return containerInfo{}
}

func (i containerInfo) save(ref backend.Ref) error {
	if err := infoFile.Save(ref.Dir, i); err != nil {
		return fmt.Errorf("save the container's record: %w", err)
	}
	return nil
}
