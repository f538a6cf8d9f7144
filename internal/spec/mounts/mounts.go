// Package mounts turns a request's mounts into ones that a daemon can take as they are.
package mounts

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/moby/sys/mountinfo"
	"github.com/opencontainers/selinux/go-selinux/label"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
)

// Resolver resolves the mounts of one container.
type Resolver struct {
	// CreateMissing makes a directory at any missing host path.
	CreateMissing bool
	// CreateUnder lists the trees in which one is made regardless. Elsewhere a missing path is an error.
	CreateUnder []string
	// MountLabel is the SELinux label for mounts that ask to be relabelled.
	MountLabel string
	// ImageID finds the image of an image volume.
	ImageID func(name string) (string, error)

	table []*mountinfo.Info
}

// Resolve returns copies of the mounts, in the same order, with real host paths and image IDs.
// It touches each source, so it hangs where one does.
func (r *Resolver) Resolve(asked []*runtimeapi.Mount) ([]*runtimeapi.Mount, error) {
	resolved := make([]*runtimeapi.Mount, len(asked))
	for i, original := range asked {
		mount := proto.CloneOf(original)
		mount.ContainerPath = filepath.Join("/", mount.ContainerPath)
		var err error
		if name := mount.GetImage().GetImage(); name != "" {
			// The node has no view of an image volume, so there is nothing to propagate to or from.
			mount.Propagation = runtimeapi.MountPropagation_PROPAGATION_PRIVATE
			mount.Image.Image, err = r.ImageID(name)
		} else {
			mount.Image = nil
			err = r.hostSource(mount)
		}
		if err != nil {
			return nil, fmt.Errorf("mount %s: %w", original.GetContainerPath(), err)
		}
		resolved[i] = mount
	}
	return resolved, nil
}

func (r *Resolver) hostSource(mount *runtimeapi.Mount) (err error) {
	if mount.HostPath, err = r.follow(mount.HostPath); err != nil {
		return err
	}
	if !utf8.ValidString(mount.HostPath) {
		return errclass.Unsupported.Errorf("host_path leads to %q, which is not UTF-8, and an OCI runtime's JSON cannot carry it", mount.HostPath)
	}
	if err := r.checkPropagation(mount); err != nil {
		return err
	}
	if mount.SelinuxRelabel && r.MountLabel != "" {
		// A filesystem with no labels is governed by its mount's context.
		if err := label.Relabel(mount.HostPath, r.MountLabel, false); err != nil && !errors.Is(err, unix.ENOTSUP) {
			return fmt.Errorf("selinux_relabel: %w", err)
		}
	}
	return nil
}

func (r *Resolver) checkPropagation(mount *runtimeapi.Mount) (err error) {
	if mount.Propagation == runtimeapi.MountPropagation_PROPAGATION_PRIVATE {
		return nil
	}
	if r.table == nil {
		if r.table, err = mountinfo.GetMounts(nil); err != nil {
			return fmt.Errorf("read the mount table: %w", err)
		}
	}
	holder := Holding(r.table, mount.HostPath)
	receives := mount.Propagation == runtimeapi.MountPropagation_PROPAGATION_HOST_TO_CONTAINER && strings.Contains(holder.Optional, "master:")
	if receives || strings.Contains(holder.Optional, "shared:") {
		return nil
	}
	return errclass.WrongState.Errorf("propagation %s needs host path %s to be on a shared mount, and %s is not one (run mount --make-rshared %[3]s)",
		mount.Propagation, mount.HostPath, holder.Mountpoint)
}

// Holding returns the mount that a path with no links lies on, or an empty one if the table has none.
func Holding(table []*mountinfo.Info, path string) *mountinfo.Info {
	holder := &mountinfo.Info{}
	for _, candidate := range table {
		// Of two mounts on one point, the later covers the earlier.
		if within(path, candidate.Mountpoint) && len(candidate.Mountpoint) >= len(holder.Mountpoint) {
			holder = candidate
		}
	}
	return holder
}

func within(path, dir string) bool {
	return path == dir || strings.HasPrefix(path, strings.TrimSuffix(dir, "/")+"/")
}

// Arrange orders resolved mounts so that parents come first. A default gives way to a mount that
// covers it, and of two mounts on one destination the later wins, as it would in the kernel.
func Arrange(defaults, resolved []*runtimeapi.Mount) []*runtimeapi.Mount {
	var arranged []*runtimeapi.Mount
	for _, fallback := range defaults {
		if !slices.ContainsFunc(resolved, func(m *runtimeapi.Mount) bool { return covers(m, fallback) }) {
			arranged = append(arranged, fallback)
		}
	}
	for i, mount := range resolved {
		if !slices.ContainsFunc(resolved[i+1:], func(later *runtimeapi.Mount) bool { return later.ContainerPath == mount.ContainerPath }) {
			arranged = append(arranged, mount)
		}
	}
	return parentsFirst(arranged)
}

// covers reports whether a requested mount replaces a default. A volume at /etc does not replace
// the pod's DNS files, but the host's /dev brings its own shm.
func covers(asked, fallback *runtimeapi.Mount) bool {
	return asked.ContainerPath == fallback.ContainerPath || asked.ContainerPath == "/dev" && within(fallback.ContainerPath, "/dev")
}
