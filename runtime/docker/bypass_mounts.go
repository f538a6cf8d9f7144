package docker

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/nsthread"
)

const atimeFlags = unix.MS_NOATIME | unix.MS_RELATIME | unix.MS_STRICTATIME

// mountOptions are the options that a bind mount has of its own.
var mountOptions = map[string]struct{ set, clear uintptr }{
	"ro":          {set: unix.MS_RDONLY},
	"rw":          {},
	"noexec":      {set: unix.MS_NOEXEC},
	"exec":        {clear: unix.MS_NOEXEC},
	"nosuid":      {set: unix.MS_NOSUID},
	"suid":        {clear: unix.MS_NOSUID},
	"nodev":       {set: unix.MS_NODEV},
	"dev":         {clear: unix.MS_NODEV},
	"nosymfollow": {set: unix.MS_NOSYMFOLLOW},
	"nodiratime":  {set: unix.MS_NODIRATIME},
	"noatime":     {set: unix.MS_NOATIME, clear: atimeFlags},
	"relatime":    {set: unix.MS_RELATIME, clear: atimeFlags},
	"strictatime": {set: unix.MS_STRICTATIME, clear: atimeFlags},
}

// A stage holds the mounts that Docker cannot make, such as a bind mount with options. We mount each in the
// container's directory, and Docker binds it from there, flags and all. The mount points are on a tmpfs, so
// a daemon that cannot see our mounts fails for lack of a source, where it would bind an empty directory.
type stage struct {
	dir   string
	count int
}

func stageDir(ref backend.Ref) string { return filepath.Join(ref.Dir, "staged") }

// add returns the path of the staged mount.
func (s *stage) add(m *runtimeapi.Mount) (string, error) {
	flags, err := stagedFlags(m)
	if err != nil {
		return "", err
	}
	target, err := s.makeMountPoint(m.GetHostPath())
	if err == nil {
		err = bind(m, target, flags)
	}
	if err != nil {
		return "", fmt.Errorf("apply mount_options under %s: %w", s.dir, err)
	}
	return target, nil
}

// addSysfs mounts a sysfs that shows the interfaces of a network namespace, or with "" the node's.
func (s *stage) addSysfs(netNS string) (string, error) {
	target, err := s.makeMountPoint("/sys")
	if err != nil {
		return "", err
	}
	mount := func() error {
		return unix.Mount("sysfs", target, "sysfs", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "")
	}
	if netNS == "" {
		return target, mount()
	}
	return target, nsthread.InNetwork(netNS, mount)
}

// makeMountPoint makes a file or a directory, whichever source is.
func (s *stage) makeMountPoint(source string) (string, error) {
	if s.count == 0 {
		if err := os.MkdirAll(s.dir, 0o700); err != nil {
			return "", err
		}
		if err := unix.Mount("criserver", s.dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "mode=0700,size=64k"); err != nil {
			return "", err
		}
	}
	s.count++
	target := filepath.Join(s.dir, strconv.Itoa(s.count))
	info, err := os.Stat(source)
	if err != nil {
		return "", err
	}
	if info.IsDir() {
		return target, os.Mkdir(target, 0o700)
	}
	return target, os.WriteFile(target, nil, 0o600)
}

func bind(m *runtimeapi.Mount, target string, flags uintptr) error {
	if err := unix.Mount(m.GetHostPath(), target, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
		return err
	}
	if m.GetPropagation() != runtimeapi.MountPropagation_PROPAGATION_BIDIRECTIONAL {
		if err := unix.Mount("", target, "", unix.MS_SLAVE|unix.MS_REC, ""); err != nil {
			return err
		}
	}
	if err := unix.Mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|flags, ""); err != nil {
		return err
	}
	if m.GetRecursiveReadOnly() {
		return unix.MountSetattr(unix.AT_FDCWD, target, unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
	}
	return nil
}

// stagedFlags adds the options to the source's own restrictions, which a remount would drop.
func stagedFlags(m *runtimeapi.Mount) (uintptr, error) {
	var source unix.Statfs_t
	if err := unix.Statfs(m.GetHostPath(), &source); err != nil {
		return 0, fmt.Errorf("host path %s: %w", m.GetHostPath(), err)
	}
	// For these four, statfs and mount use the same bits.
	flags := uintptr(source.Flags) & (unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC)
	if m.GetReadonly() {
		flags |= unix.MS_RDONLY
	}
	for _, name := range m.GetMountOptions() {
		option, known := mountOptions[name]
		if !known {
			return 0, errclass.Unsupported.Errorf("mount_options: %q cannot be set on Docker; noexec, nosuid, nodev, nosymfollow and the atime options can", name)
		}
		flags = flags&^option.clear | option.set
	}
	return flags, nil
}

// unstage succeeds only if nothing is mounted there any more: the core deletes the tree next.
func unstage(ref backend.Ref) error {
	if ref.Dir == "" {
		return nil
	}
	dir := stageDir(ref)
	for {
		// While a copy is shared, unmounting it would unmount what is below the user's own path too.
		err := unix.Mount("", dir, "", unix.MS_PRIVATE|unix.MS_REC, "")
		if err == nil {
			err = unix.Unmount(dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
		}
		if err == nil {
			continue
		}
		if removed := os.Remove(dir); removed != nil && !errors.Is(removed, os.ErrNotExist) {
			return fmt.Errorf("unmount %s: %w", dir, errors.Join(err, removed))
		}
		return nil
	}
}
