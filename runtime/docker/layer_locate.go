package docker

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/containerd/api/services/introspection/v1"
	"github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/docker/docker/api/types/container"
	"github.com/moby/sys/mountinfo"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/host"
)

const snapshotterPlugin = "io.containerd.snapshotter.v1"

func (d *daemon) usesContainerdStore() bool {
	return slices.Contains(d.info.DriverStatus, [2]string{"driver-type", snapshotterPlugin})
}

// tempDir is where dockerd keeps temporary files, unless DOCKER_TMPDIR moves them.
func (d *daemon) tempDir() string {
	return filepath.Join(d.info.DockerRootDir, "tmp")
}

// imageDir returns a directory on the filesystem that holds images and writable layers.
func (d *daemon) imageDir(ctx context.Context) string {
	candidates := []string{filepath.Join(d.info.DockerRootDir, d.info.Driver)}
	if d.usesContainerdStore() {
		plugin := snapshotterPlugin + "." + d.info.Driver
		candidates = []string{
			d.underlay.snapshotterRoot(ctx, d.info.Driver),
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

func (u *underlay) snapshotterRoot(ctx context.Context, snapshotter string) string {
	if u == nil {
		return ""
	}
	ctx = u.scope(ctx)
	filter := fmt.Sprintf("type==%q,id==%q", snapshotterPlugin, snapshotter)
	answer, err := introspection.NewIntrospectionClient(u.conn).Plugins(ctx, &introspection.PluginsRequest{Filters: []string{filter}})
	if err != nil || len(answer.GetPlugins()) == 0 {
		logrus.WithError(err).Warn("Docker's containerd did not say where it keeps images; assuming its usual directory")
		return ""
	}
	return answer.GetPlugins()[0].GetExports()["root"]
}

// layerDir returns the directory of a container's writable layer, or "" if the storage driver has none.
func (d *daemon) layerDir(ctx context.Context, inspected *container.InspectResponse) string {
	if dir := inspected.GraphDriver.Data["UpperDir"]; dir != "" || !d.usesContainerdStore() {
		return dir
	}
	dir, err := d.underlay.upperDir(ctx, d.info.Driver, inspected.ID)
	if dir != "" {
		return dir
	}
	logrus.WithError(err).WithField("container", inspected.ID).Debug("Docker's containerd did not say where the writable layer is")
	return mountedUpperDir(inspected.State.Pid, inspected.ID)
}

// upperDir returns "" for a snapshot that is no overlay.
func (u *underlay) upperDir(ctx context.Context, snapshotter, key string) (string, error) {
	if u == nil {
		return "", nil
	}
	ctx = u.scope(ctx)
	answer, err := snapshots.NewSnapshotsClient(u.conn).Mounts(ctx, &snapshots.MountsRequest{Snapshotter: snapshotter, Key: key})
	if len(answer.GetMounts()) == 0 {
		return "", err
	}
	return upperDirOption(answer.GetMounts()[0].GetOptions()), nil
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
	return upperDirOption(strings.Split(mounts[0].VFSOptions, ","))
}

func upperDirOption(options []string) string {
	for _, option := range options {
		if dir, found := strings.CutPrefix(option, "upperdir="); found {
			return dir
		}
	}
	return ""
}
