package testbed

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const cgroupRoot = "/sys/fs/cgroup"

// CgroupV2 reports whether the node has the unified cgroup hierarchy.
func CgroupV2() bool {
	var stat unix.Statfs_t
	return unix.Statfs(cgroupRoot, &stat) == nil && stat.Type == unix.CGROUP2_SUPER_MAGIC
}

// hierarchy is one cgroup v1 tree, and this process's place in it.
type hierarchy struct {
	controllers string // such as "cpu,cpuacct" or "name=systemd"
	path        string
}

func (h hierarchy) mountPoint() string {
	return filepath.Join(cgroupRoot, strings.TrimPrefix(h.controllers, "name="))
}

func ownHierarchies() ([]hierarchy, error) {
	text, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	var hierarchies []hierarchy
	for line := range strings.Lines(string(text)) {
		if fields := strings.SplitN(strings.TrimSpace(line), ":", 3); len(fields) == 3 && fields[1] != "" {
			hierarchies = append(hierarchies, hierarchy{controllers: fields[1], path: fields[2]})
		}
	}
	return hierarchies, nil
}

// planCgroups chooses the node's cgroup directories. On v1 they nest in the caller's. On v2 a cgroup
// that holds processes, as the caller's does, cannot pass controllers down, so the node's is at the top.
func planCgroups(name string) ([]string, error) {
	if CgroupV2() {
		return []string{filepath.Join(cgroupRoot, name)}, nil
	}
	hierarchies, err := ownHierarchies()
	if err != nil {
		return nil, err
	}
	var dirs []string
	for _, h := range hierarchies {
		if _, err := os.Stat(h.mountPoint()); err == nil {
			dirs = append(dirs, filepath.Join(h.mountPoint(), h.path, name))
		}
	}
	return dirs, nil
}

func createCgroups(dirs []string) error {
	if CgroupV2() {
		if err := delegateControllers(cgroupRoot); err != nil {
			return err
		}
	}
	for _, dir := range dirs {
		if err := os.Mkdir(dir, 0o755); err != nil {
			return err
		}
		if CgroupV2() {
			continue
		}
		// A new v1 cpuset is empty, and takes no process until it is filled.
		for _, name := range []string{"cpuset.cpus", "cpuset.mems"} {
			if value, err := os.ReadFile(filepath.Join(dir, "..", name)); err == nil {
				if err := os.WriteFile(filepath.Join(dir, name), value, 0); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// delegateControllers makes a v2 cgroup's controllers available to its children.
func delegateControllers(dir string) error {
	available, err := os.ReadFile(filepath.Join(dir, "cgroup.controllers"))
	if err != nil {
		return err
	}
	for controller := range strings.FieldsSeq(string(available)) {
		if err := os.WriteFile(filepath.Join(dir, "cgroup.subtree_control"), []byte("+"+controller), 0); err != nil {
			return fmt.Errorf("enable the %s controller: %w", controller, err)
		}
	}
	return nil
}

func enterCgroup(dir string) error {
	return os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0)
}

// mountCgroups shows the node its own cgroups as the root. It needs a fresh /sys.
func mountCgroups(v2 bool) error {
	if v2 {
		if err := mount("cgroup2", cgroupRoot, ""); err != nil {
			return err
		}
		leaf := filepath.Join(cgroupRoot, "init")
		if err := os.Mkdir(leaf, 0o755); err != nil {
			return err
		}
		if err := enterCgroup(leaf); err != nil {
			return err
		}
		return delegateControllers(cgroupRoot)
	}
	hierarchies, err := ownHierarchies()
	if err != nil {
		return err
	}
	if err := mount("tmpfs", cgroupRoot, "mode=755"); err != nil {
		return err
	}
	for _, h := range hierarchies {
		if h.path != "/" {
			continue // not mounted outside, so the node has no cgroup of its own there
		}
		options := h.controllers
		if strings.HasPrefix(options, "name=") {
			options = "none," + options
		}
		if err := mount("cgroup", h.mountPoint(), options); err != nil {
			return err
		}
		if names := strings.Split(h.controllers, ","); len(names) > 1 {
			for _, name := range names {
				if err := os.Symlink(h.controllers, filepath.Join(cgroupRoot, name)); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// cgroupsUnder lists the given cgroups and their descendants, parents first.
func cgroupsUnder(roots ...string) []string {
	var dirs []string
	for _, root := range roots {
		_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				dirs = append(dirs, path)
			}
			return nil
		})
	}
	return dirs
}

// thawCgroups lets paused containers die: on v1 a frozen process outlasts SIGKILL.
func thawCgroups(roots ...string) {
	for _, dir := range cgroupsUnder(roots...) {
		if strings.HasPrefix(dir, cgroupRoot+"/freezer/") {
			_ = os.WriteFile(filepath.Join(dir, "freezer.state"), []byte("THAWED"), 0)
		}
	}
}

func removeCgroups(roots []string) error {
	thawCgroups(roots...)
	return poll(func() error {
		for _, dir := range slices.Backward(cgroupsUnder(roots...)) {
			if err := os.Remove(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		return nil
	})
}
