package docker

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

// A mountPoint is one place in a container, with the spellings under which Docker is to mount it.
//
// Docker goes by spelling alone. It makes a volume for each VOLUME unless a mount is spelled like
// it (daemon/create_unix.go in moby), and mounts in the order of the number of slashes
// (daemon/volumes.go). So a mount that replaces a VOLUME must take that spelling, and whatever lies
// below must have a longer one.
type mountPoint struct {
	path string
	// source is nil for a VOLUME that gets a volume.
	source  *runtimeapi.Mount
	targets []string
	// mayBeCovered marks a directory of the mount above, which shows the same files.
	mayBeCovered bool
}

// spellMounts returns the mounts under the spellings that make Docker arrive at the core's layout.
// It adds to host the volumes that Docker would not make by itself.
func spellMounts(host *container.HostConfig, mounts []*runtimeapi.Mount, volumes []backend.Volume, stage *stage) ([]*runtimeapi.Mount, error) {
	if len(volumes) == 0 {
		return mounts, nil
	}
	points, err := mountPoints(mounts, volumes, stage)
	if err != nil {
		return nil, err
	}
	var spelled []*runtimeapi.Mount
	for i, point := range points {
		if target := point.targetAfter(points[:i]); target != "" {
			point.targets = append(point.targets, target)
			if point.source == nil {
				host.Mounts = append(host.Mounts, mount.Mount{Type: mount.TypeVolume, Target: target})
			}
		}
		if point.source == nil {
			continue
		}
		for _, target := range point.targets {
			m := proto.CloneOf(point.source)
			m.ContainerPath = target
			spelled = append(spelled, m)
		}
	}
	return spelled, nil
}

// mountPoints returns parents first. The only targets so far are the spellings of VOLUMEs.
func mountPoints(mounts []*runtimeapi.Mount, volumes []backend.Volume, stage *stage) ([]*mountPoint, error) {
	var points []*mountPoint
	byPath := map[string]*mountPoint{}
	add := func(point *mountPoint) { points, byPath[point.path] = append(points, point), point }
	for _, m := range mounts {
		add(&mountPoint{path: m.GetContainerPath(), source: m})
	}
	for _, volume := range volumes {
		switch holder := byPath[volume.Mount]; {
		case byPath[volume.Path] != nil:
		case holder == nil:
			add(&mountPoint{path: volume.Path})
		default:
			source, err := stageBelow(stage, holder.source, strings.TrimPrefix(volume.Path, holder.path+"/"))
			if err != nil {
				return nil, fmt.Errorf("mount %s in place of the image's VOLUME %s: %w", holder.path, volume.Declared, err)
			}
			add(&mountPoint{path: volume.Path, source: source, mayBeCovered: true})
		}
		byPath[volume.Path].targets = append(byPath[volume.Path].targets, volume.Declared)
	}
	slices.SortStableFunc(points, func(a, b *mountPoint) int { return cmp.Compare(slashes(a.path), slashes(b.path)) })
	return points, nil
}

// targetAfter returns a spelling that Docker mounts after all that lies above the point, or "" if it needs no further one.
func (p *mountPoint) targetAfter(earlier []*mountPoint) string {
	needed, throughLast := 0, ""
	for _, above := range earlier {
		below, isAbove := strings.CutPrefix(p.path, above.path+"/")
		for _, target := range above.targets {
			if isAbove && slashes(target) >= needed {
				needed, throughLast = slashes(target)+1, target+"/"+below
			}
		}
	}
	switch {
	case p.mayBeCovered, slices.ContainsFunc(p.targets, func(target string) bool { return slashes(target) >= needed }):
		return ""
	case slashes(p.path) >= needed:
		return p.path
	}
	return throughLast
}

func slashes(path string) int { return strings.Count(path, "/") }

// stageBelow returns a mount of a directory inside another's source. The pod controls what is in
// there, and could swap the directory for a link to the node's files, so it is bound by descriptor.
func stageBelow(stage *stage, holder *runtimeapi.Mount, below string) (*runtimeapi.Mount, error) {
	root, err := os.OpenRoot(holder.GetHostPath())
	if err != nil {
		return nil, err
	}
	defer root.Close()
	dir, err := root.OpenFile(below, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	opened := proto.CloneOf(holder)
	opened.HostPath = fmt.Sprint("/proc/self/fd/", dir.Fd())
	staged, err := stage.add(opened)
	return &runtimeapi.Mount{HostPath: staged, Propagation: holder.GetPropagation()}, err
}
