package docker

import (
	"context"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/spec/ocispec"
)

// addMounts uses Docker's structured mounts, in which a path may hold colons, commas and spaces.
func (b *Backend) addMounts(ctx context.Context, d *daemon, request *container.CreateRequest, mounts []*runtimeapi.Mount, stage *stage) error {
	for _, m := range mounts {
		var translated mount.Mount
		var err error
		if m.GetImage().GetImage() == "" {
			translated, err = d.hostMount(m, stage)
		} else if translated, err = b.imageMount(ctx, d, m); err == nil {
			translated.Source, err = d.imageSource(translated, request.HostConfig.Mounts)
		}
		if err != nil {
			return fmt.Errorf("mount %s: %w", m.GetContainerPath(), err)
		}
		request.HostConfig.Mounts = append(request.HostConfig.Mounts, translated)
	}
	return nil
}

func (d *daemon) hostMount(m *runtimeapi.Mount, stage *stage) (mount.Mount, error) {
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
	options := &mount.BindOptions{Propagation: mount.Propagation(ocispec.PropagationOption(m.GetPropagation()))}
	// Docker refuses a private mount above or below its data root, judged by plain prefixes. Told nothing,
	// it makes that one rslave (validateBindDaemonRoot in moby's daemon/volumes_linux.go).
	root, source := d.info.DockerRootDir, m.GetHostPath()
	if options.Propagation == mount.PropagationRPrivate && (strings.HasPrefix(source, root) || strings.HasPrefix(root, source)) {
		options.Propagation = ""
	}
	if m.GetReadonly() && d.has(apiRecursiveReadOnly) {
		options.ReadOnlyForceRecursive = m.GetRecursiveReadOnly()
		options.ReadOnlyNonRecursive = !m.GetRecursiveReadOnly()
	}
	return mount.Mount{Type: mount.TypeBind, Source: m.GetHostPath(), Target: m.GetContainerPath(), ReadOnly: m.GetReadonly(), BindOptions: options}
}
