package docker

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/docker/docker/api/types/container"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/spec/ocispec"
)

// addDevices adds host and CDI devices. It returns the container's mounts with those that CDI adds.
func (b *Backend) addDevices(ctx context.Context, d *daemon, request *container.CreateRequest, c *backend.Container) ([]*runtimeapi.Mount, error) {
	models := filepath.Join(c.Ref.Dir, "devices")
	for i, asked := range c.Config.GetDevices() {
		if err := addHostDevice(ctx, request.HostConfig, c, asked, filepath.Join(models, "host-"+strconv.Itoa(i))); err != nil {
			return nil, err
		}
	}
	names, err := ocispec.CDIDeviceNames(c.Config)
	if err != nil || len(names) == 0 {
		return c.Mounts, err
	}
	edits, err := cdiEdits(b.options.CDISpecDirs, names, c.User)
	if err != nil {
		return nil, err
	}
	// Set these two ourselves even where Docker applies the edits. It would apply them to the main process
	// only, and an exec would lack them.
	request.Env = mergeEnv(request.Env, edits.Process.Env)
	for _, group := range edits.Process.User.AdditionalGids {
		request.HostConfig.GroupAdd = append(request.HostConfig.GroupAdd, strconv.FormatUint(uint64(group), 10))
	}

	mounts, beyond := cdiMounts(edits, c.Mounts)
	if beyond = cmp.Or(beyond, beyondEngineAPI(edits)); beyond == "" {
		return mounts, addDeviceNodes(request.HostConfig, edits.Linux, models)
	}
	if len(d.info.CDISpecDirs) == 0 {
		return nil, d.tooOld("CDI_devices: a spec with "+beyond, "Docker 28.2, Docker 25 with its cdi feature on")
	}
	if _, err := cdiEdits(d.info.CDISpecDirs, names, c.User); err != nil {
		return nil, errclass.Unsupported.Errorf("only Docker can apply a spec with %s, so add its directory to cdi-spec-dirs in daemon.json: %w", beyond, err)
	}
	request.HostConfig.DeviceRequests = []container.DeviceRequest{{Driver: "cdi", DeviceIDs: names}}
	return c.Mounts, nil
}

// addHostDevice uses models, which it makes in dir, for a device that is to have another owner than on the host.
func addHostDevice(ctx context.Context, host *container.HostConfig, c *backend.Container, asked *runtimeapi.Device, dir string) error {
	device := backend.DeviceOf(asked)
	// Docker would notice only at the start. A directory stands for the devices in it.
	if info, err := os.Stat(device.HostPath); err != nil || info.Mode()&(os.ModeDevice|os.ModeDir) == 0 {
		return errclass.Invalid.Errorf("devices: host_path %s is not a device", device.HostPath)
	}
	if c.DeviceUID == 0 && c.DeviceGID == 0 {
		host.Devices = append(host.Devices, container.DeviceMapping{
			PathOnHost: device.HostPath, PathInContainer: device.Destination, CgroupPermissions: device.Permissions,
		})
		return nil
	}
	edits := &specs.Spec{Linux: &specs.Linux{Resources: &specs.LinuxResources{}}}
	if err := ocispec.AddDevices(ctx, edits, c, asked); err != nil {
		return err
	}
	return addDeviceNodes(host, edits.Linux, dir)
}

// cdiEdits returns what the devices add to an empty container.
func cdiEdits(dirs, names []string, user *runtimeapi.LinuxContainerUser) (*specs.Spec, error) {
	edits := &specs.Spec{
		Process: &specs.Process{User: specs.User{UID: uint32(user.GetUid()), GID: uint32(user.GetGid())}},
		Linux:   &specs.Linux{Resources: &specs.LinuxResources{}},
	}
	return edits, ocispec.InjectCDIDevices(edits, names, dirs)
}

// beyondEngineAPI names an edit that no field of the API expresses, or returns "".
func beyondEngineAPI(edits *specs.Spec) string {
	switch {
	case edits.Hooks != nil:
		return "hooks"
	case edits.Linux.IntelRdt != nil:
		return "Intel RDT settings"
	case len(edits.Linux.NetDevices) > 0:
		return "network devices"
	case slices.ContainsFunc(edits.Linux.Devices, func(device specs.LinuxDevice) bool { return device.Type == "p" }):
		return "a FIFO"
	}
	return ""
}

// cdiMounts returns mounts with the edits' own, or else names one that is no plain bind mount.
func cdiMounts(edits *specs.Spec, mounts []*runtimeapi.Mount) (merged []*runtimeapi.Mount, beyond string) {
	merged = slices.Clone(mounts)
	for _, edit := range edits.Mounts {
		added := &runtimeapi.Mount{HostPath: edit.Source, ContainerPath: filepath.Clean(edit.Destination)}
		isBind := edit.Type == "bind"
		for _, option := range edit.Options {
			switch _, known := mountOptions[option]; {
			case option == "bind", option == "rbind":
				isBind = true
			case option == "ro":
				added.Readonly = true
			case option == "rw", option == "private", option == "rprivate":
			case known:
				added.MountOptions = append(added.MountOptions, option)
			default:
				return nil, "the mount option " + option
			}
		}
		if !isBind {
			return nil, "a mount that is not a bind mount"
		}
		merged = slices.DeleteFunc(merged, func(m *runtimeapi.Mount) bool {
			return filepath.Clean(m.GetContainerPath()) == added.GetContainerPath()
		})
		merged = append(merged, added)
	}
	return merged, ""
}

// addDeviceNodes makes a model of each node in dir: Docker copies a device's numbers, mode and owner from a host path.
func addDeviceNodes(host *container.HostConfig, edits *specs.Linux, dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return fmt.Errorf("make a directory for device nodes: %w", err)
	}
	for i, device := range edits.Devices {
		model := filepath.Join(dir, strconv.Itoa(i))
		if err := makeNode(model, device); err != nil {
			return fmt.Errorf("make a node for the device %s: %w", device.Path, err)
		}
		mapping := container.DeviceMapping{PathOnHost: model, PathInContainer: device.Path}
		for _, rule := range edits.Resources.Devices {
			if rule.Type == device.Type && rule.Major != nil && *rule.Major == device.Major && rule.Minor != nil && *rule.Minor == device.Minor {
				mapping.CgroupPermissions = rule.Access
			}
		}
		host.Devices = slices.DeleteFunc(host.Devices, func(other container.DeviceMapping) bool { return other.PathInContainer == device.Path })
		host.Devices = append(host.Devices, mapping)
	}
	return nil
}

func makeNode(path string, device specs.LinuxDevice) error {
	kind := uint32(unix.S_IFCHR)
	if device.Type == "b" {
		kind = unix.S_IFBLK
	}
	if err := unix.Mknod(path, kind, int(unix.Mkdev(uint32(device.Major), uint32(device.Minor)))); err != nil {
		return err
	}
	if err := os.Chown(path, int(*cmp.Or(device.UID, new(uint32))), int(*cmp.Or(device.GID, new(uint32)))); err != nil {
		return err
	}
	return os.Chmod(path, cmp.Or(device.FileMode, new(os.FileMode(0o666))).Perm())
}

func mergeEnv(env, overrides []string) []string {
	for _, override := range overrides {
		name, _, _ := strings.Cut(override, "=")
		env = slices.DeleteFunc(env, func(variable string) bool { return strings.HasPrefix(variable, name+"=") })
		env = append(env, override)
	}
	return env
}
