package runtime

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/opencontainers/selinux/go-selinux/label"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/cgroup"
	"github.com/criserver/criserver/internal/spec"
	"github.com/criserver/criserver/network"
	"github.com/criserver/criserver/proto/statev1"
)

const (
	// netNSDir is where CNI plugins that run in a pod of their own expect network namespaces.
	netNSDir = "/var/run/netns"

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

// releaseRunFiles unpins the namespaces and frees the shared memory.
func (s *Service) releaseRunFiles(v *podView) error {
	s.options.Stats.PodStopped(v.GetId())
	if err := s.system.unpin(v.paths()); err != nil {
		return err
	}
	if path := v.GetShmPath(); path != "" {
		if err := s.system.unmountShm(path); err != nil {
			return err
		}
	}
	return os.RemoveAll(filepath.Join(s.options.RunDir, v.GetKey()))
}

// podForSpec is what a container takes from its pod. Its files are read-only where its root is.
func (s *Service) podForSpec(v *podView, readOnly bool) (spec.Pod, error) {
	handler, err := s.handlerOf(v)
	var mounts []*runtimeapi.Mount
	for _, name := range podFiles {
		mounts = append(mounts, &runtimeapi.Mount{
			ContainerPath: "/etc/" + name, HostPath: filepath.Join(s.store.Pods.Dir(v.GetKey()), name), Readonly: readOnly,
		})
	}
	return spec.Pod{Pod: v.forBackend(handler), SELinux: v.selinux(), Mounts: append(mounts, s.sandbox.shmMounts(v)...)}, err
}
