package network

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/nsthread"
)

const (
	ownNamespaces = "/proc/thread-self/ns"
	// maxHostname is the kernel's HOST_NAME_MAX.
	maxHostname = 64
)

// A pin is a bind mount that keeps a namespace alive with no process in it.
type pin struct {
	kind string
	flag int
	path string
}

func pinsOf(paths backend.Namespaces) []pin {
	return slices.DeleteFunc([]pin{
		{"user", unix.CLONE_NEWUSER, paths.User},
		{"net", unix.CLONE_NEWNET, paths.Net},
		{"ipc", unix.CLONE_NEWIPC, paths.IPC},
		{"uts", unix.CLONE_NEWUTS, paths.UTS},
	}, func(p pin) bool { return p.path == "" })
}

// CreateNamespaces makes and pins a namespace for each path that is set, names the host and brings
// lo up. With paths.User, that namespace has user's mappings and owns the others. An error leaves no pin.
func CreateNamespaces(paths backend.Namespaces, hostname string, user *runtimeapi.UserNamespace) error {
	if paths.UTS != "" && len(hostname) > maxHostname {
		return errclass.Invalid.Errorf("hostname %q is longer than %d bytes", hostname, maxHostname)
	}
	flags := 0
	for _, p := range pinsOf(paths) {
		flags |= p.flag
	}
	if flags == 0 {
		return nil
	}
	if err := nsthread.Run(func() error { return create(paths, flags, hostname, user) }); err != nil {
		return errors.Join(err, Unpin(paths))
	}
	return nil
}

// create changes its thread's namespaces, so it must run inside nsthread.Run.
func create(paths backend.Namespaces, flags int, hostname string, user *runtimeapi.UserNamespace) (err error) {
	if paths.User != "" {
		err = pinFromChild(paths, flags, user)
	} else {
		err = pinFromThread(paths, flags)
	}
	if err != nil {
		return err
	}
	if paths.UTS != "" && hostname != "" {
		if err := unix.Sethostname([]byte(hostname)); err != nil {
			return fmt.Errorf("set hostname %q: %w", hostname, err)
		}
	}
	if paths.Net != "" {
		return bringUpLoopback()
	}
	return nil
}

// pinFromThread leaves the thread in the new namespaces.
func pinFromThread(paths backend.Namespaces, flags int) error {
	if err := unix.Unshare(flags); err != nil {
		return fmt.Errorf("create the pod's namespaces: %w", err)
	}
	return pinAll(paths, ownNamespaces)
}

// pinFromChild does the same through a child, because a process with threads cannot enter a user
// namespace. The child is traced, so it stops at its exec and runs no instruction of the program.
func pinFromChild(paths backend.Namespaces, flags int, user *runtimeapi.UserNamespace) error {
	if len(user.GetUids()) == 0 || len(user.GetGids()) == 0 {
		return errclass.Invalid.Errorf("userns_options needs both uids and gids")
	}
	child, err := os.StartProcess("/proc/self/exe", []string{"criserver-userns"}, &os.ProcAttr{Env: []string{}, Sys: &syscall.SysProcAttr{
		Cloneflags:                 uintptr(flags),
		UidMappings:                idMappings(user.GetUids()),
		GidMappings:                idMappings(user.GetGids()),
		GidMappingsEnableSetgroups: true,
		Ptrace:                     true,
		Pdeathsig:                  syscall.SIGKILL,
	}})
	if errors.Is(err, unix.EINVAL) {
		return errclass.Invalid.Errorf("the kernel refuses the uids or gids of userns_options, which must not be empty ranges or overlap: %w", err)
	}
	if err != nil {
		return fmt.Errorf("create the pod's user namespace: %w", err)
	}
	defer killTraced(child)
	if err := pinAll(paths, namespacesOf(child.Pid)); err != nil {
		return err
	}
	return join(backend.Namespaces{Net: paths.Net, UTS: paths.UTS})
}

// killTraced kills and reaps a traced child. os.Process.Wait would not do, because wait4 also reports its stop to a tracer.
func killTraced(child *os.Process) {
	_ = child.Kill()
	for {
		var status unix.WaitStatus
		if _, err := unix.Wait4(child.Pid, &status, 0, nil); !errors.Is(err, unix.EINTR) && (err != nil || !status.Stopped()) {
			break
		}
	}
	_ = child.Release()
}

func idMappings(given []*runtimeapi.IDMapping) []syscall.SysProcIDMap {
	mappings := make([]syscall.SysProcIDMap, len(given))
	for i, m := range given {
		mappings[i] = syscall.SysProcIDMap{ContainerID: int(m.GetContainerId()), HostID: int(m.GetHostId()), Size: int(m.GetLength())}
	}
	return mappings
}

// PinNamespaces pins those of a running pause container, and brings lo up. An error leaves no pin.
func PinNamespaces(paths backend.Namespaces, pid int) error {
	if err := nsthread.Run(func() error { return pinFromProcess(paths, pid) }); err != nil {
		return errors.Join(err, Unpin(paths))
	}
	return nil
}

// pinFromProcess changes its thread's namespaces, so it must run inside nsthread.Run.
func pinFromProcess(paths backend.Namespaces, pid int) error {
	if err := pinAll(paths, namespacesOf(pid)); err != nil {
		return err
	}
	// If pause has died and a process of the node has its PID, plugins and sysctls would change the node itself.
	for _, p := range pinsOf(paths) {
		if sameFile(p.path, filepath.Join(ownNamespaces, p.kind)) {
			return fmt.Errorf("the pause process %d is in the node's %s namespace, not one of its own", pid, p.kind)
		}
	}
	if paths.Net == "" {
		return nil
	}
	if err := join(backend.Namespaces{Net: paths.Net}); err != nil {
		return err
	}
	return bringUpLoopback()
}

// Pinned reports whether each path that is set still holds a namespace.
func Pinned(paths backend.Namespaces) bool {
	return !slices.ContainsFunc(pinsOf(paths), func(p pin) bool { return !isNamespace(p.path) })
}

// Unpin releases the namespaces and removes their files. It can be repeated.
func Unpin(paths backend.Namespaces) error {
	var faults []error
	for _, p := range pinsOf(paths) {
		// A retried pin may have stacked mounts, so unmount until that fails. If a mount is left, the removal fails with EBUSY.
		var unmounted error
		for unmounted == nil {
			unmounted = unix.Unmount(p.path, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
		}
		if err := os.Remove(p.path); err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTDIR) {
			faults = append(faults, fmt.Errorf("unpin the %s namespace: %w", p.kind, err))
		}
	}
	return errors.Join(faults...)
}

func pinAll(paths backend.Namespaces, from string) error {
	for _, p := range pinsOf(paths) {
		err := os.MkdirAll(filepath.Dir(p.path), 0o711)
		if err == nil {
			if err = unix.Mknod(p.path, unix.S_IFREG|0o444, 0); errors.Is(err, unix.EEXIST) {
				err = nil
			}
		}
		if err == nil {
			err = unix.Mount(filepath.Join(from, p.kind), p.path, "", unix.MS_BIND, "")
		}
		if err != nil {
			return fmt.Errorf("pin namespace %s at %s: %w", filepath.Join(from, p.kind), p.path, err)
		}
	}
	return nil
}

func namespacesOf(pid int) string { return "/proc/" + strconv.Itoa(pid) + "/ns" }

func isNamespace(path string) bool {
	var filesystem unix.Statfs_t
	return unix.Statfs(path, &filesystem) == nil && filesystem.Type == unix.NSFS_MAGIC
}

func sameFile(a, b string) bool {
	first, firstErr := os.Stat(a)
	second, secondErr := os.Stat(b)
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}
