package docker

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strings"
	"unicode/utf8"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// addMounts uses Docker's structured mounts, in which a path may hold colons, commas and spaces.
func (b *Backend) addMounts(ctx context.Context, d *daemon, request *container.CreateRequest, p *backend.Process, mounts []*runtimeapi.Mount, stage *stage) error {
	for _, m := range mounts {
		var translated mount.Mount
		var err error
		switch {
		case len(m.GetUidMappings())+len(m.GetGidMappings()) > 0:
			err = unsupported("uidMappings and gidMappings", "Docker has no ID-mapped mounts")
		case m.GetImage().GetImage() != "":
			if translated, err = b.imageMount(ctx, d, m); err == nil {
				translated.Source, err = d.imageSource(translated, request.HostConfig.Mounts)
			}
		default:
			translated, err = d.hostMount(p, m, stage)
		}
		if err != nil {
			return fmt.Errorf("mount %s: %w", m.GetContainerPath(), err)
		}
		request.HostConfig.Mounts = append(request.HostConfig.Mounts, translated)
	}
	return nil
}

func (d *daemon) hostMount(p *backend.Process, m *runtimeapi.Mount, stage *stage) (mount.Mount, error) {
	if handler, _ := d.facts.Handler(p.Pod.Handler); m.GetRecursiveReadOnly() && !handler.RecursiveReadOnly {
		return mount.Mount{}, d.tooOld("recursive_read_only", "Docker 25 with runc 1.1 on Linux 5.12")
	}
	// Docker's JSON cannot carry a path that is not UTF-8, to which a link may have led.
	if len(m.GetMountOptions()) == 0 && utf8.ValidString(m.GetHostPath()) {
		return d.bindMount(m), nil
	}
	staged, err := stage.add(m)
	if err != nil {
		return mount.Mount{}, err
	}
	// The staged mount is already read-only if it should be. Asked to make it so, runc would clear its other flags.
	return d.bindMount(&runtimeapi.Mount{HostPath: staged, ContainerPath: m.GetContainerPath(), Propagation: m.GetPropagation()}), nil
}

func (d *daemon) bindMount(m *runtimeapi.Mount) mount.Mount {
	options := &mount.BindOptions{}
	switch m.GetPropagation() {
	case runtimeapi.MountPropagation_PROPAGATION_BIDIRECTIONAL:
		options.Propagation = mount.PropagationRShared
	case runtimeapi.MountPropagation_PROPAGATION_HOST_TO_CONTAINER:
		options.Propagation = mount.PropagationRSlave
	case runtimeapi.MountPropagation_PROPAGATION_PRIVATE:
		// Around its data root, judged by plain prefixes, Docker refuses private and by default uses rslave.
		if root, source := d.info.DockerRootDir, m.GetHostPath(); !strings.HasPrefix(source, root) && !strings.HasPrefix(root, source) {
			options.Propagation = mount.PropagationRPrivate
		}
	}
	if m.GetReadonly() && d.has(apiRecursiveReadOnly) {
		options.ReadOnlyForceRecursive = m.GetRecursiveReadOnly()
		options.ReadOnlyNonRecursive = !m.GetRecursiveReadOnly()
	}
	return mount.Mount{Type: mount.TypeBind, Source: m.GetHostPath(), Target: m.GetContainerPath(), ReadOnly: m.GetReadonly(), BindOptions: options}
}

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
