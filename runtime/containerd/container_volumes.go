package containerd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"

	"github.com/containerd/containerd/v2/client"
	continuityfs "github.com/containerd/continuity/fs"
	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/opencontainers/selinux/go-selinux/label"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/spec/ocispec"
)

// provideMounts gives every mount a host path, and adds those for the image's VOLUMEs.
func (m *creation) provideMounts(ctx context.Context, requested []*runtimeapi.Mount, volumes []backend.Volume) ([]*runtimeapi.Mount, error) {
	mounts := slices.Clone(requested)
	for i, volume := range mounts {
		if volume.GetImage().GetImage() == "" {
			continue
		}
		var err error
		if mounts[i], err = m.imageVolume(ctx, volume, strconv.Itoa(i)); err != nil {
			return nil, err
		}
	}
	declared, err := m.declaredVolumes(ctx, volumes)
	if err != nil {
		return nil, err
	}
	mounts = append(mounts, declared...)
	for _, volume := range mounts {
		if !volume.GetSelinuxRelabel() || m.request.Security.MountLabel == "" {
			continue
		}
		if err := label.Relabel(volume.GetHostPath(), m.request.Security.MountLabel, false); err != nil && !errors.Is(err, unix.ENOTSUP) {
			return nil, fmt.Errorf("relabel %s for SELinux: %w", volume.GetHostPath(), err)
		}
	}
	return mounts, nil
}

// imageVolume checks an image volume now, and arranges to mount it in the container's directory
// once there is a record to hold its snapshot.
func (m *creation) imageVolume(ctx context.Context, volume *runtimeapi.Mount, name string) (*runtimeapi.Mount, error) {
	image, err := m.backend.manifestByID(ctx, volume.GetImage().GetImage())
	if err != nil {
		return nil, err
	}
	target := m.path(imagesDir, name)
	bound := proto.CloneOf(volume)
	bound.HostPath, bound.Readonly, bound.SelinuxRelabel = target, true, false
	// The snapshot is mapped, so the bind mount must not be.
	bound.UidMappings, bound.GidMappings = nil, nil
	if subPath := volume.GetImageSubPath(); subPath != "" {
		err := m.backend.readImage(ctx, m.runtime.Snapshotter, image, func(root string) error {
			resolved, err := securejoin.SecureJoin(root, subPath)
			if err == nil {
				_, err = os.Lstat(resolved)
			}
			if err != nil {
				return errclass.Invalid.Errorf("mount %s: image_sub_path %q does not exist in image %s", volume.GetContainerPath(), subPath, image.id)
			}
			bound.HostPath += resolved[len(root):]
			return nil
		})
		if err != nil {
			return nil, err
		}
	}

	view := snapshotRequest{snapshotter: m.runtime.Snapshotter, key: imageVolumeKey(m.id, name), image: image}
	if uids := ocispec.Mappings(volume.GetUidMappings()); len(uids) > 0 {
		// Only an overlay is mapped, and a view of one layer is not one.
		view.writable = true
		view.options = append(view.options, client.WithUserNSRemapperLabels(uids, ocispec.Mappings(volume.GetGidMappings())))
	}
	m.labels[snapshotReference+view.snapshotter+"/"+name] = view.key
	m.afterRecord = append(m.afterRecord, func(ctx context.Context) error {
		mounts, err := m.backend.makeSnapshot(ctx, view)
		if err != nil {
			return err
		}
		// The root of a user namespace may have to pass through.
		if err := os.MkdirAll(target, 0o711); err != nil {
			return err
		}
		return m.backend.mountSnapshot(ctx, view, withMountLabel(mounts, m.request.Security.MountLabel), target)
	})
	return bound, nil
}

// imageVolumeKey names the snapshot of a container's image volume.
func imageVolumeKey(id, name string) string { return id + "-image-" + name }

// unmountImageVolumes unmounts a container's image volumes, and any layers that the daemon has mounted for them.
// It mounts none for overlayfs.
func (b *Backend) unmountImageVolumes(ctx context.Context, c *container, s *settings) error {
	dir := c.path(imagesDir)
	if err := unmountChildren(dir); err != nil || s.snapshotter == defaultSnapshotter {
		return err
	}
	volumes, _ := os.ReadDir(dir) // Most containers have none.
	for _, volume := range volumes {
		b.deactivate(ctx, imageVolumeKey(c.id, volume.Name()))
	}
	return nil
}

// declaredVolumes makes a directory, with the image's files, for each VOLUME that no mount replaces.
func (m *creation) declaredVolumes(ctx context.Context, declared []backend.Volume) ([]*runtimeapi.Mount, error) {
	spellings := map[string]string{}
	var volumes []*runtimeapi.Mount
	for _, wanted := range declared {
		if wanted.Mount != "" || spellings[wanted.Path] != "" {
			continue
		}
		spellings[wanted.Path] = wanted.Declared
		volume := &runtimeapi.Mount{ContainerPath: wanted.Path, HostPath: m.path(volumesDir, strconv.Itoa(len(volumes))), SelinuxRelabel: true}
		if pod := m.request.Pod; pod.Namespaces.User != "" {
			mappings := pod.Config.GetLinux().GetSecurityContext().GetNamespaceOptions().GetUsernsOptions()
			volume.UidMappings, volume.GidMappings = mappings.GetUids(), mappings.GetGids()
		}
		volumes = append(volumes, volume)
	}
	if len(volumes) == 0 {
		return nil, nil
	}
	return volumes, m.backend.readImage(ctx, m.runtime.Snapshotter, m.image, func(root string) error {
		for _, volume := range volumes {
			if err := fillVolume(volume.GetHostPath(), root, spellings[volume.GetContainerPath()]); err != nil {
				return fmt.Errorf("copy the image's volume %s: %w", volume.GetContainerPath(), err)
			}
		}
		return nil
	})
}

func fillVolume(dir, root, declared string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	source, err := securejoin.SecureJoin(root, declared)
	if err != nil {
		return err
	}
	if _, err := os.Lstat(source); errors.Is(err, fs.ErrNotExist) {
		return os.Chmod(dir, 0o755)
	}
	return continuityfs.CopyDir(dir, source, continuityfs.WithXAttrExclude("security.selinux"))
}
