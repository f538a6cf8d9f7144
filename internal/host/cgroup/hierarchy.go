package cgroup

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"
)

const (
	mountRoot = "/sys/fs/cgroup"
	// unifiedKey stands for every controller of cgroup v2, as it does in /proc/PID/cgroup.
	unifiedKey = ""
)

// mount is where a hierarchy is mounted, and which of its cgroups is at the top.
type mount struct{ point, root string }

// layout maps a node's controllers to their mounts.
type layout map[string]mount

var node = sync.OnceValue(func() layout {
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	if err != nil {
		logrus.WithError(err).Warn("The cgroup mounts cannot be listed, so containers will have no stats")
	}
	var fs unix.Statfs_t
	return layoutOf(mounts, unix.Statfs(mountRoot, &fs) == nil && fs.Type == unix.CGROUP2_SUPER_MAGIC)
})

// layoutOf ignores the v2 mount of a hybrid node, because runtimes put no controller there.
func layoutOf(mounts []*mountinfo.Info, unified bool) layout {
	found := layout{}
	for _, info := range mounts {
		at := mount{info.Mountpoint, info.Root}
		switch {
		case unified && info.Mountpoint == mountRoot:
			found[unifiedKey] = at
		case !unified && info.FSType == "cgroup" && strings.HasPrefix(info.Mountpoint, mountRoot+"/"):
			for option := range strings.SplitSeq(info.VFSOptions, ",") {
				if slices.Contains(v1Controllers, option) {
					found[option] = at
				}
			}
		}
	}
	return found
}

var v1Controllers = []string{
	"blkio", "cpu", "cpuacct", "cpuset", "devices", "freezer", "hugetlb", "memory", "misc",
	"net_cls", "net_prio", "perf_event", "pids", "rdma",
}

// Unified reports whether the node uses cgroup v2 alone.
func Unified() bool {
	_, unified := node()[unifiedKey]
	return unified
}

// RemoveEmpty removes the cgroup at a cgroupfs-style path from each hierarchy in which nothing uses it.
func RemoveEmpty(cgroupPath string) {
	deadline := time.Now().Add(exitTimeout)
	if Unified() {
		removeGroup(filepath.Join(mountRoot, cgroupPath), deadline)
		return
	}
	// Runtimes also use hierarchies without a controller, such as systemd's.
	hierarchies, _ := os.ReadDir(mountRoot)
	for _, hierarchy := range hierarchies {
		removeGroup(filepath.Join(mountRoot, hierarchy.Name(), cgroupPath), deadline)
	}
}

// exitTimeout bounds the wait for a killed process. For a moment after it has left cgroup.procs, rmdir still fails with EBUSY.
const exitTimeout = time.Second

func removeGroup(dir string, deadline time.Time) {
	for errors.Is(unix.Rmdir(dir), unix.EBUSY) && time.Now().Before(deadline) {
		if listed, err := os.ReadFile(dir + "/cgroup.procs"); err != nil || len(listed) > 0 || len(appendChildren(nil, dir)) > 0 {
			return
		}
		time.Sleep(2 * time.Millisecond)
	}
}

var v2Controllers = sync.OnceValue(func() []string {
	text, _ := os.ReadFile(mountRoot + "/cgroup.controllers")
	return strings.Fields(string(text))
})

// HasController reports whether containers can use a controller, such as hugetlb.
func HasController(name string) bool {
	if Unified() {
		return slices.Contains(v2Controllers(), name)
	}
	_, mounted := node()[name]
	return mounted
}

// HasSwap reports whether the kernel accounts for swap by cgroup.
func HasSwap() bool { return hasSwap() }

var hasSwap = sync.OnceValue(func() bool {
	if !Unified() {
		return At("/").has("memory", "memory.memsw.limit_in_bytes")
	}
	// The root cgroup has memory files only inside a cgroup namespace, so look at its children too.
	if At("/").has("memory", "memory.swap.max") {
		return true
	}
	children, _ := os.ReadDir(mountRoot)
	return slices.ContainsFunc(children, func(child os.DirEntry) bool {
		return child.IsDir() && At(child.Name()).has("memory", "memory.swap.max")
	})
})

// HasPressure reports whether cgroups have pressure stall information.
func HasPressure() bool { return hasPressure() }

var hasPressure = sync.OnceValue(func() bool {
	_, err := os.ReadFile("/proc/pressure/cpu")
	return err == nil && Unified()
})
