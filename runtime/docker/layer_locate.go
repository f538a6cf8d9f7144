package docker

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/containerd/api/services/introspection/v1"
	"github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/docker/docker/api/types/container"
	"github.com/moby/sys/mountinfo"
	"github.com/sirupsen/logrus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
)

const (
	snapshotterPlugin  = "io.containerd.snapshotter.v1"
	snapshotterTimeout = 2 * time.Second
)

// snapshotter reads from Docker's containerd where layers are, which the Engine API does not say.
type snapshotter struct {
	conn            *grpc.ClientConn
	name, namespace string
}

func (d *daemon) usesContainerdStore() bool {
	return slices.Contains(d.info.DriverStatus, [2]string{"driver-type", snapshotterPlugin})
}

func newSnapshotter(d *daemon) (*snapshotter, error) {
	containerd := d.info.Containerd
	if !d.usesContainerdStore() || containerd == nil || containerd.Address == "" {
		return nil, nil
	}
	address := "unix://" + strings.TrimPrefix(containerd.Address, "unix://")
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, fmt.Errorf("the daemon's containerd address %q: %w", containerd.Address, err)
	}
	return &snapshotter{conn: conn, name: d.info.Driver, namespace: containerd.Namespaces.Containers}, nil
}

// imageDir returns a directory on the filesystem that holds images and writable layers.
func (d *daemon) imageDir(ctx context.Context) string {
	candidates := []string{filepath.Join(d.info.DockerRootDir, d.info.Driver)}
	if d.usesContainerdStore() {
		plugin := snapshotterPlugin + "." + d.info.Driver
		candidates = []string{
			d.snapshotter.root(ctx),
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

func (s *snapshotter) root(ctx context.Context) string {
	if s == nil {
		return ""
	}
	ctx, cancel := context.WithTimeout(ctx, snapshotterTimeout)
	defer cancel()
	filter := fmt.Sprintf("type==%q,id==%q", snapshotterPlugin, s.name)
	answer, err := introspection.NewIntrospectionClient(s.conn).Plugins(ctx, &introspection.PluginsRequest{Filters: []string{filter}})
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
	if d.snapshotter != nil {
		return d.snapshotter.upperDir(ctx, inspected.ID)
	}
	return mountedUpperDir(inspected.State.Pid, inspected.ID)
}

func (s *snapshotter) upperDir(ctx context.Context, id string) string {
	ctx, cancel := context.WithTimeout(metadata.AppendToOutgoingContext(ctx, "containerd-namespace", s.namespace), snapshotterTimeout)
	defer cancel()
	answer, err := snapshots.NewSnapshotsClient(s.conn).Mounts(ctx, &snapshots.MountsRequest{Snapshotter: s.name, Key: id})
	if err != nil || len(answer.GetMounts()) == 0 {
		logrus.WithError(err).WithField("container", id).Debug("Docker's containerd did not say where the writable layer is")
		return ""
	}
	return upperDirOption(answer.GetMounts()[0].GetOptions())
}

// mountedUpperDir reads the layer from a running container's root mount.
func mountedUpperDir(pid int, id string) string {
	file, err := os.Open("/proc/" + strconv.Itoa(pid) + "/mountinfo")
	if err != nil {
		return ""
	}
	defer file.Close()
	mounts, err := mountinfo.GetMountsFromReader(file, mountinfo.SingleEntryFilter("/"))
	if err != nil || len(mounts) == 0 || !inContainer(pid, id) {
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
