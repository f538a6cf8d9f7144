package runtime

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/opencontainers/selinux/go-selinux/label"
	"golang.org/x/sys/unix"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/cgroup"
	"github.com/criserver/criserver/network"
	"github.com/criserver/criserver/proto/statev1"
)

const (
	// netNSDir is where CNI plugins that run in a pod of their own expect network namespaces.
	netNSDir = "/var/run/netns"
	shmBytes = 64 << 20

	hostsFile    = "hosts"
	hostnameFile = "hostname"
	resolvFile   = "resolv.conf"
)

var podFiles = []string{hostsFile, hostnameFile, resolvFile}

// namespacePaths depend on the key alone, so a pod whose record is lost can still be unpinned.
func (s *Service) namespacePaths(key string) *statev1.Namespaces {
	dir := filepath.Join(s.options.RunDir, key)
	return &statev1.Namespaces{
		Net: filepath.Join(netNSDir, "criserver-"+key),
		Ipc: filepath.Join(dir, "ipc"), Uts: filepath.Join(dir, "uts"), User: filepath.Join(dir, "user"),
	}
}

func (s *Service) shmPath(key string) string { return filepath.Join(s.options.RunDir, key, "shm") }

// cgroupPath is the pod's cgroup as a path in the hierarchy, or empty if it has none of its own.
func (v *podView) cgroupPath() string {
	if v.GetCgroupDriver() != backend.Systemd || v.GetCgroupParent() == "" {
		return v.GetCgroupParent()
	}
	path, _ := cgroup.ExpandSlice(v.GetCgroupParent()) // A malformed slice has no cgroup.
	return path
}

func (s *Service) writePodFiles(v *podView) error {
	resolv, err := network.ResolvConf(v.GetConfig().GetDnsConfig())
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Join(s.options.RunDir, v.GetKey()), 0o711); err != nil {
		return err
	}
	if err := s.writePodFile(v, resolvFile, resolv); err != nil {
		return err
	}
	return s.writePodFile(v, hostnameFile, []byte(v.GetHostname()+"\n"))
}

func (s *Service) writeHosts(v *podView) error {
	hosts, err := network.HostsFile(v.GetHostname(), v.GetIps(), v.paths().Net == "")
	if err != nil {
		return err
	}
	return s.writePodFile(v, hostsFile, hosts)
}

func (s *Service) writePodFile(v *podView, name string, content []byte) error {
	path := filepath.Join(s.store.Pods.Dir(v.GetKey()), name)
	if err := os.WriteFile(path, content, 0o644); err != nil {
		return err
	}
	// Every user in the pod must read it, whatever our umask.
	if err := os.Chmod(path, 0o644); err != nil {
		return err
	}
	if uid, gid := v.hostRoot(); v.paths().User != "" {
		if err := os.Chown(path, uid, gid); err != nil {
			return err
		}
	}
	return label.SetFileLabel(path, v.GetMountLabel())
}

// relabelPodFiles opens the pod's files to a container that has an SELinux level of its own. They
// then have no level, so the pod's other containers keep their access.
func (s *Service) relabelPodFiles(v *podView, mountLabel string) error {
	if mountLabel == "" || mountLabel == v.GetMountLabel() {
		return nil
	}
	for _, name := range podFiles {
		if err := label.Relabel(filepath.Join(s.store.Pods.Dir(v.GetKey()), name), mountLabel, true); err != nil {
			return fmt.Errorf("relabel the pod's %s: %w", name, err)
		}
	}
	return nil
}

// hostRoot returns who the pod's root is on the host.
func (v *podView) hostRoot() (uid, gid int) {
	if v.paths().User == "" {
		return 0, 0
	}
	user := v.security().GetNamespaceOptions().GetUsernsOptions()
	return int(user.GetUids()[0].GetHostId()), int(user.GetGids()[0].GetHostId())
}

func mountShm(v *podView) error {
	if v.GetShmPath() == "" {
		return nil
	}
	if err := os.Mkdir(v.GetShmPath(), 0o700); err != nil {
		return err
	}
	uid, gid := v.hostRoot()
	options := label.FormatMountLabel(fmt.Sprintf("mode=1777,size=%d,uid=%d,gid=%d", shmBytes, uid, gid), v.GetMountLabel())
	if err := unix.Mount("shm", v.GetShmPath(), "tmpfs", unix.MS_NOEXEC|unix.MS_NOSUID|unix.MS_NODEV, options); err != nil {
		return fmt.Errorf("mount the pod's /dev/shm: %w", err)
	}
	return nil
}

// releaseRunFiles unpins the namespaces and frees the shared memory.
func (s *Service) releaseRunFiles(v *podView) error {
	s.options.Stats.PodStopped(v.GetId())
	if err := network.Unpin(v.paths()); err != nil {
		return err
	}
	if path := v.GetShmPath(); path != "" {
		err := unix.Unmount(path, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
		if err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("unmount the pod's /dev/shm: %w", err)
		}
	}
	return os.RemoveAll(filepath.Join(s.options.RunDir, v.GetKey()))
}

// podMounts are the mounts that every container of the pod gets, unless it asks for its own.
func (s *Service) podMounts(v *podView, readOnly bool) []*runtimeapi.Mount {
	var mounts []*runtimeapi.Mount
	for _, name := range podFiles {
		mounts = append(mounts, &runtimeapi.Mount{
			ContainerPath: "/etc/" + name, HostPath: filepath.Join(s.store.Pods.Dir(v.GetKey()), name), Readonly: readOnly,
		})
	}
	if !s.traits.JoinsByPath {
		return mounts // The daemon shares the pause container's /dev/shm with its IPC namespace.
	}
	shm := &runtimeapi.Mount{ContainerPath: "/dev/shm", HostPath: v.GetShmPath()}
	if v.paths().IPC == "" {
		shm.HostPath = "/dev/shm"
	}
	return append(mounts, shm)
}

func saveAttachment(a *network.Attachment) *statev1.Attachment {
	saved := &statev1.Attachment{Config: a.Config, Interface: a.Interface, Capabilities: a.Capabilities}
	for _, argument := range a.Args {
		saved.Arguments = append(saved.Arguments, &statev1.Attachment_Argument{Name: argument[0], Value: argument[1]})
	}
	return saved
}

func (v *podView) attachment() *network.Attachment {
	saved := v.GetAttachment()
	a := &network.Attachment{
		Config: saved.GetConfig(), PodID: v.GetId(), NetNS: v.paths().Net, Interface: saved.GetInterface(), Capabilities: saved.GetCapabilities(),
	}
	for _, argument := range saved.GetArguments() {
		a.Args = append(a.Args, [2]string{argument.GetName(), argument.GetValue()})
	}
	return a
}
