package docker

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/docker/docker/api/types/container"
	"github.com/moby/sys/mountinfo"
	"github.com/opencontainers/go-digest"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// imageDir returns a directory on the filesystem that holds images and writable layers.
func (d *daemon) imageDir(ctx context.Context) string {
	candidates := []string{filepath.Join(d.info.DockerRootDir, d.info.Driver)}
	if d.usesContainerdStore() {
		plugin := containerdapi.SnapshotterPlugin + "." + d.info.Driver
		candidates = []string{
			d.snapshotterRoot(ctx),
			filepath.Join(d.info.DockerRootDir, "containerd", "daemon", plugin),
			filepath.Join("/var/lib/containerd", plugin),
		}
	}
	for _, dir := range candidates {
		if _, err := os.Stat(dir); err == nil {
			return dir
		}
	}
	return d.info.DockerRootDir
}

func (d *daemon) snapshotterRoot(ctx context.Context) string {
	if d.containerd == nil {
		return ""
	}
	answer, err := d.containerd.IntrospectionService().Plugins(ctx, fmt.Sprintf("type==%q,id==%q", containerdapi.SnapshotterPlugin, d.info.Driver))
	if err != nil || len(answer.GetPlugins()) == 0 {
		logrus.WithError(err).Warn("Docker's containerd did not say where it keeps images; assuming its usual directory")
		return ""
	}
	return answer.GetPlugins()[0].GetExports()["root"]
}

// LayerUsage implements backend.ImageStore. The API has no size for a layer. Its total, /system/df, walks every
// image of the containerd store, and before Docker 23 also scans the files of all containers and volumes.
func (b *Backend) LayerUsage(ctx context.Context, chainID string) (backend.LayerUsage, error) {
	d, err := b.daemon()
	switch {
	case err != nil:
		return backend.LayerUsage{}, err
	case !d.usesContainerdStore():
		return d.classicLayerUsage(chainID)
	case d.containerd == nil:
		return backend.LayerUsage{}, errclass.Unsupported.Errorf("a layer's size is in Docker's containerd, which was not found")
	}
	usage, err := d.containerd.LayerUsage(ctx, d.info.Driver, chainID)
	if errors.Is(err, errclass.Unavailable) {
		return usage, errclass.Unsupported.Errorf("a layer's size is in Docker's containerd, which cannot be reached: %s", err.Error())
	}
	return usage, err
}

// classicLayerUsage reads the size that dockerd saved with the layer (SetSize in moby's daemon/internal/layer/filestore.go).
func (d *daemon) classicLayerUsage(chainID string) (backend.LayerUsage, error) {
	layer, err := digest.Parse(chainID)
	if err != nil {
		return backend.LayerUsage{}, errclass.Invalid.Errorf("layer %q: %w", chainID, err)
	}
	database := filepath.Join(d.info.DockerRootDir, "image", d.info.Driver, "layerdb")
	if _, err := os.Stat(database); err != nil {
		return backend.LayerUsage{}, errclass.Unsupported.Errorf("read Docker's layer database: %w", err)
	}
	text, err := os.ReadFile(filepath.Join(database, layer.Algorithm().String(), layer.Encoded(), "size"))
	if errors.Is(err, fs.ErrNotExist) {
		return backend.LayerUsage{}, errclass.NotFound.Errorf("Docker has no layer %s", chainID)
	}
	if err != nil {
		return backend.LayerUsage{}, err
	}
	bytes, err := strconv.ParseUint(string(text), 10, 64)
	if err != nil {
		return backend.LayerUsage{}, fmt.Errorf("read the size of layer %s: %w", chainID, err)
	}
	return backend.LayerUsage{Bytes: bytes}, nil
}

// layerDir returns the directory of a container's writable layer, or "" if the storage driver has none.
// Docker's inspect names it only with the classic store.
func (d *daemon) layerDir(ctx context.Context, inspected *container.InspectResponse) string {
	if dir := inspected.GraphDriver.Data["UpperDir"]; dir != "" || !d.usesContainerdStore() {
		return dir
	}
	if d.containerd != nil {
		mounts, err := d.containerd.SnapshotService(d.info.Driver).Mounts(ctx, inspected.ID)
		if len(mounts) > 0 {
			if dir := host.OverlayOption(mounts[0].Options, "upperdir"); dir != "" {
				return dir
			}
		}
		logrus.WithError(err).WithField("container", inspected.ID).Debug("Docker's containerd did not say where the writable layer is")
	}
	return mountedUpperDir(inspected.State.Pid, inspected.ID)
}

// mountedUpperDir reads the layer from a running container's root mount.
func mountedUpperDir(pid int, id string) string {
	file, err := os.Open("/proc/" + strconv.Itoa(pid) + "/mountinfo")
	if err != nil {
		return ""
	}
	defer file.Close()
	mounts, err := mountinfo.GetMountsFromReader(file, mountinfo.SingleEntryFilter("/"))
	if err != nil || len(mounts) == 0 || !host.InContainer(pid, id) {
		return ""
	}
	return host.OverlayOption(strings.Split(mounts[0].VFSOptions, ","), "upperdir")
}
