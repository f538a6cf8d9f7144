package network

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/nsthread"
)

var ipcSysctls = []string{
	"kernel/msgmax", "kernel/msgmnb", "kernel/msgmni", "kernel/msg_next_id", "kernel/sem", "kernel/sem_next_id",
	"kernel/shmall", "kernel/shmmax", "kernel/shmmni", "kernel/shm_next_id", "kernel/shm_rmid_forced",
}

// ValidateSysctls refuses a sysctl that would change the node and not only the pod.
func ValidateSysctls(sysctls map[string]string, hostNetwork, hostIPC bool) error {
	for _, name := range slices.Sorted(maps.Keys(sysctls)) {
		_, namespace, err := parseSysctl(name)
		switch {
		case err != nil:
			return err
		case namespace == unix.CLONE_NEWIPC && hostIPC:
			return errclass.Invalid.Errorf("sysctl %q cannot be set in a pod that uses the node's IPC namespace", name)
		case namespace != unix.CLONE_NEWIPC && hostNetwork:
			return errclass.Invalid.Errorf("sysctl %q cannot be set in a pod that uses the node's network", name)
		}
	}
	return nil
}

// SetSysctls sets sysctls in a pod's namespaces, in order of name. Call it after Add, since a sysctl may name eth0.
func SetSysctls(paths backend.Namespaces, sysctls map[string]string) error {
	if len(sysctls) == 0 {
		return nil
	}
	paths.User = ""
	return nsthread.Run(func() error {
		if err := join(paths); err != nil {
			return err
		}
		for _, name := range slices.Sorted(maps.Keys(sysctls)) {
			file, namespace, err := parseSysctl(name)
			if err != nil {
				return err
			}
			if !slices.ContainsFunc(pinsOf(paths), func(p pin) bool { return p.flag == namespace }) {
				return errclass.Invalid.Errorf("sysctl %q cannot be set, because the pod's containers share no namespace of their own that holds it", name)
			}
			if err := setSysctl(name, "/proc/sys/"+file, sysctls[name]); err != nil {
				return err
			}
		}
		return nil
	})
}

// parseSysctl follows sysctl.d(5): if the first separator is a dot, a slash stands for a dot within a name.
func parseSysctl(name string) (file string, namespace int, err error) {
	file = name
	if first := strings.IndexAny(name, "./"); first >= 0 && name[first] == '.' {
		file = strings.NewReplacer(".", "/", "/", ".").Replace(name)
	}
	switch {
	case !fs.ValidPath(file) || strings.ContainsRune(file, 0):
		return "", 0, errclass.Invalid.Errorf("sysctl %q is not a valid name", name)
	case strings.HasPrefix(file, "net/"):
		return file, unix.CLONE_NEWNET, nil
	case strings.HasPrefix(file, "fs/mqueue/"), slices.Contains(ipcSysctls, file):
		return file, unix.CLONE_NEWIPC, nil
	case file == "kernel/domainname":
		return file, unix.CLONE_NEWUTS, nil
	}
	return "", 0, errclass.Invalid.Errorf("sysctl %q is not one that a pod can have to itself (net.*, kernel.shm*, kernel.msg*, kernel.sem, fs.mqueue.*, kernel.domainname)", name)
}

func setSysctl(name, file, value string) error {
	err := writeSysctl(file, value)
	// In a user namespace, newer kernels let only the pod's root, who owns the file, write an IPC sysctl.
	var info unix.Stat_t
	if errors.Is(err, unix.EACCES) && unix.Stat(file, &info) == nil && int(info.Uid) != unix.Geteuid() {
		err = asUser(info.Uid, func() error { return writeSysctl(file, value) })
	}
	switch {
	case err == nil:
		return nil
	case errors.Is(err, fs.ErrNotExist):
		return errclass.Invalid.Errorf("sysctl %q does not exist in a pod on this kernel", name)
	case errors.Is(err, unix.EINVAL) && value == "":
		// Kubernetes accepts an empty value, and runc's write of no bytes changes nothing.
		logrus.Warnf("sysctl %q has an empty value, and is left as it is", name)
		return nil
	case errors.Is(err, unix.EINVAL), errors.Is(err, unix.ERANGE), errors.Is(err, unix.EISDIR):
		return errclass.Invalid.Errorf("the kernel refuses the value %q for sysctl %q", value, name)
	}
	return fmt.Errorf("set sysctl %q to %q: %w", name, value, err)
}

func writeSysctl(file, value string) error {
	handle, err := os.OpenFile(file, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	// The newline makes an empty value a write, which the kernel can then judge.
	_, err = handle.WriteString(value + "\n")
	return errors.Join(err, handle.Close())
}

// asUser changes the effective UID of this thread alone, inside nsthread.Run. Go's own wrappers would change every thread's.
func asUser(uid uint32, work func() error) error {
	const unchanged = ^uintptr(0)
	own := uintptr(unix.Geteuid())
	if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, unchanged, uintptr(uid), unchanged); errno != 0 {
		return errno
	}
	err := work()
	if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, unchanged, own, unchanged); errno != 0 {
		return errno
	}
	return err
}
