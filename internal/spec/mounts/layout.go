package mounts

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

var (
	// usualPaths are mounted in nearly every container. They do not lie within one another, so a
	// container with no other mount and no VOLUME is started without a look at its image.
	usualPaths = []string{
		"/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/dev/shm", "/dev/termination-log",
		"/var/run/secrets/kubernetes.io/serviceaccount",
	}
	// runtimePaths are covered by the OCI runtime before any mount of ours.
	runtimePaths = []string{"/dev", "/proc", "/sys"}
)

// Lay works out where the pod's files, the resolved mounts and the image's VOLUMEs meet once the
// image's links are followed. It may make a directory in a mount's source, so it hangs where that does.
func (l *ImageLinks) Lay(ctx context.Context, image *backend.Image, defaults, resolved []*runtimeapi.Mount) (backend.Layout, error) {
	mounts := slices.Concat(defaults, parentsFirst(resolved))
	var asked, declared []string
	for _, mount := range mounts {
		asked = append(asked, mount.GetContainerPath())
	}
	for volume := range image.Config.Volumes {
		// Docker (daemon/create_unix.go) and containerd's plugin also clean the path as text,
		// so a ".." is dropped even after a link.
		if volume = path.Join("/", volume); volume != "/" {
			declared = append(declared, volume)
		}
	}
	slices.Sort(declared)
	declared = slices.Compact(declared)
	if len(declared) == 0 && !slices.ContainsFunc(asked, func(p string) bool { return !slices.Contains(usualPaths, p) }) {
		return backend.Layout{}, nil
	}

	var places map[string]string
	err := l.read(ctx, image, func(readlink backend.Readlink) (err error) {
		places, err = locate(asked, declared, readlink)
		return err
	})
	if err != nil {
		return backend.Layout{}, fmt.Errorf("follow the mounts' paths in image %s: %w", image.ID, err)
	}
	layout := backend.Layout{Moved: moved(slices.Concat(asked, declared), places)}
	for _, volume := range declared {
		layout.Volumes = append(layout.Volumes, placeVolume(volume, mounts, places))
	}
	return layout, nil
}

// locate maps each path to where it leads. A mount covers the image's links below it, which a
// VOLUME, being a copy of the image, does not. So where one mount lands can depend on where another
// does. locate repeats until nothing moves, and each round settles at least one more mount.
func locate(asked, declared []string, readlink backend.Readlink) (map[string]string, error) {
	places := map[string]string{}
	for range len(asked) + 1 {
		before := maps.Clone(places)
		for _, spelled := range slices.Concat(asked, declared) {
			place, err := followLinks(spelled, readlink, func(dir string) bool {
				return slices.Contains(runtimePaths, dir) ||
					slices.ContainsFunc(asked, func(other string) bool { return places[other] == dir && other != spelled })
			})
			if err != nil {
				return nil, err
			}
			places[spelled] = place
		}
		if maps.Equal(before, places) {
			break
		}
	}
	return places, nil
}

// moved returns the paths that must be replaced by where they lead, because that is at, above or below
// another path. The rest stay as they were written, which is how NRI plugins and monitoring agents look for them.
func moved(paths []string, places map[string]string) map[string]string {
	meeting := map[string]string{}
	for i, spelled := range paths {
		place := places[spelled]
		for j, other := range paths {
			if place != spelled && i != j && (within(place, places[other]) || within(places[other], place)) {
				meeting[spelled] = place
			}
		}
	}
	return meeting
}

// ArrangeIn is Arrange for the paths that a layout gives the mounts.
func ArrangeIn(layout backend.Layout, defaults, resolved []*runtimeapi.Mount) []*runtimeapi.Mount {
	return Arrange(move(layout, defaults), move(layout, parentsFirst(resolved)))
}

// parentsFirst sorts mounts by the depth of their paths as written, as containerd's plugin does (orderedMounts in
// internal/cri/opts). Where two paths lead to one place, the same mount then ends up on top.
func parentsFirst(mounts []*runtimeapi.Mount) []*runtimeapi.Mount {
	return slices.SortedStableFunc(slices.Values(mounts), func(a, b *runtimeapi.Mount) int {
		return cmp.Compare(strings.Count(a.GetContainerPath(), "/"), strings.Count(b.GetContainerPath(), "/"))
	})
}

func move(layout backend.Layout, mounts []*runtimeapi.Mount) []*runtimeapi.Mount {
	mounts = slices.Clone(mounts)
	for i, mount := range mounts {
		if place, found := layout.Moved[mount.GetContainerPath()]; found {
			mounts[i] = proto.CloneOf(mount)
			mounts[i].ContainerPath = place
		}
	}
	return mounts
}
