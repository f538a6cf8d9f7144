package mounts

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

// placeVolume decides whether one of the image's VOLUMEs gives way to the innermost mount that holds it.
func placeVolume(declared string, mounts []*runtimeapi.Mount, places map[string]string) backend.Volume {
	volume := backend.Volume{Declared: declared, Path: places[declared]}
	var holder *runtimeapi.Mount
	var holderPlace string
	for _, mount := range mounts {
		if place := places[mount.GetContainerPath()]; within(volume.Path, place) && len(place) >= len(holderPlace) {
			holder, holderPlace = mount, place
		}
	}
	if holder == nil {
		return volume
	}
	log := logrus.WithFields(logrus.Fields{"volume": declared, "mount": holder.GetContainerPath()})
	switch {
	case volume.Path == holderPlace:
		volume.Mount = holderPlace
	case within(declared, holder.GetContainerPath()):
		// Every runtime mounts such a VOLUME on top, and pods rely on its files and its owner.
		if !holder.GetReadonly() {
			log.Warn("The image's VOLUME covers a part of the pod's mount, and what is written there goes with the container. To keep it, mount the VOLUME's own path")
		}
	case holder.GetReadonly():
		// The VOLUME leads through a link into a read-only mount. No write can be lost there, and the
		// runtime could not make a mount point in it, so keep the path as it was declared.
		volume.Path = declared
	default:
		if err := makeDirsIn(holder.GetHostPath(), strings.TrimPrefix(volume.Path, holderPlace+"/")); err != nil {
			log.WithError(err).Warn("The image's VOLUME leads into the pod's mount, which cannot hold it. What is written there may go with the container")
			volume.Path = declared
			break
		}
		volume.Mount = holderPlace
	}
	return volume
}

// makeDirsIn makes the directory that the runtime would have made as the VOLUME's mount point. It
// gets the owner and mode of source, so that whoever may write to the pod's volume may write to it.
// The pod controls what is in source, so no link is followed out of it.
func makeDirsIn(source, below string) error {
	root, err := os.OpenRoot(source + "/.") // Without the dot, opening a FIFO would hang.
	if err != nil {
		return err
	}
	defer root.Close()
	model, err := root.Stat(".")
	if err != nil {
		return err
	}
	var reached string
	for name := range strings.SplitSeq(below, "/") {
		reached = path.Join(reached, name)
		made := root.Mkdir(reached, model.Mode().Perm())
		if made != nil && !errors.Is(made, fs.ErrExist) {
			return made
		}
		dir, err := root.OpenFile(reached, os.O_RDONLY|unix.O_DIRECTORY, 0)
		if err != nil {
			return err
		}
		if owner, known := model.Sys().(*syscall.Stat_t); known && made == nil {
			// A filesystem that refuses these, such as SMB, has one owner and mode for all its files.
			_ = dir.Chown(int(owner.Uid), int(owner.Gid))
			_ = dir.Chmod(model.Mode())
		}
		if err := dir.Close(); err != nil {
			return err
		}
	}
	return nil
}
