// Package cgroup finds control groups and reads their files, on cgroup v1 and v2.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"

	"github.com/prometheus/procfs"
)

// Group is one cgroup. It holds nothing open. The zero Group has no files.
type Group struct {
	path string
	// dirs has a directory for each v1 controller, or the one directory of v2.
	dirs map[string]string
}

// At returns the group at a cgroupfs-style path, the same in each hierarchy. It need not exist.
func At(cgroupPath string) Group { return node().at(cgroupPath) }

func (l layout) at(cgroupPath string) Group {
	group := Group{path: path.Join("/", cgroupPath), dirs: make(map[string]string, len(l))}
	for controller, mounted := range l {
		group.dirs[controller] = path.Join(mounted.point, group.path)
	}
	return group
}

// OfProcess returns the group of the container that a process is in. Its name must contain
// mustContain, the container's ID, because the PID may by now be another process's.
func OfProcess(pid int, mustContain string) (Group, error) {
	var memberships []procfs.Cgroup
	process, err := procfs.NewProc(pid)
	if err == nil {
		memberships, err = process.Cgroups()
	}
	if err != nil {
		return Group{}, fmt.Errorf("find the cgroup of process %d: %w", pid, err)
	}
	group := node().containerGroup(memberships, mustContain)
	if len(group.dirs) == 0 {
		return Group{}, fmt.Errorf("process %d is in no cgroup of container %s: %w", pid, mustContain, fs.ErrNotExist)
	}
	return group, nil
}

// containerGroup turns a process's memberships into directories. It leaves out each hierarchy in which
// the process is not in container id's cgroup, or in which that cgroup lies outside the part mounted here.
func (l layout) containerGroup(memberships []procfs.Cgroup, id string) Group {
	group := Group{dirs: map[string]string{}}
	for _, membership := range memberships {
		own, found := cutBelow(membership.Path, id)
		if !found {
			continue
		}
		if membership.HierarchyID == 0 {
			membership.Controllers = []string{unifiedKey}
		}
		for _, controller := range membership.Controllers {
			mounted, known := l[controller]
			if !known {
				continue
			}
			below, visible := strings.CutPrefix(own+"/", strings.TrimSuffix(mounted.root, "/")+"/")
			if !visible || strings.Contains("/"+below, "/../") {
				continue
			}
			group.dirs[controller] = path.Join(mounted.point, below)
			if group.path == "" || controller == "memory" {
				group.path = path.Join("/", below)
			}
		}
	}
	return group
}

// cutBelow ends a path at the element that holds id. An init system in the container moves itself to a child
// cgroup such as init.scope, whose figures would leave out the container's other processes.
func cutBelow(cgroupPath, id string) (string, bool) {
	start := strings.Index(cgroupPath, id)
	if start < 0 || id == "" {
		return cgroupPath, start == 0
	}
	if rest := strings.IndexByte(cgroupPath[start+len(id):], '/'); rest >= 0 {
		return cgroupPath[:start+len(id)+rest], true
	}
	return cgroupPath, true
}

// ExpandSlice turns a systemd slice's name into its path: a-b.slice is /a.slice/a-b.slice.
func ExpandSlice(slice string) (string, error) {
	name, isSlice := strings.CutSuffix(slice, ".slice")
	if !isSlice || strings.Contains(name, "/") {
		return "", fmt.Errorf("%q is not the name of a systemd slice", slice)
	}
	if name == "-" {
		return "/", nil
	}
	var expanded, prefix string
	for part := range strings.SplitSeq(name, "-") {
		if part == "" {
			return "", fmt.Errorf("%q is not the name of a systemd slice: it has an empty part", slice)
		}
		expanded += "/" + prefix + part + ".slice"
		prefix += part + "-"
	}
	return expanded, nil
}

// Path returns the group's cgroupfs-style path.
func (g Group) Path() string { return g.path }

// Dir returns the directory with a controller's files, or "" where the node lacks the controller.
func (g Group) Dir(controller string) string {
	if g.unified() {
		return g.dirs[unifiedKey]
	}
	return g.dirs[controller]
}

func (g Group) unified() bool { return g.dirs[unifiedKey] != "" }

func (g Group) has(controller, file string) bool {
	dir := g.Dir(controller)
	if dir == "" {
		return false
	}
	_, err := os.Stat(dir + "/" + file)
	return err == nil
}

// Write sets one of a controller's files.
func (g Group) Write(controller, file, value string) error {
	dir := g.Dir(controller)
	if dir == "" {
		return fmt.Errorf("set %s: the %s cgroup controller is not mounted: %w", file, controller, fs.ErrNotExist)
	}
	if strings.Contains(file, "/") {
		return fmt.Errorf("%q is not the name of a cgroup file: %w", file, fs.ErrInvalid)
	}
	out, err := os.OpenFile(dir+"/"+file, os.O_WRONLY|os.O_TRUNC, 0)
	if err == nil {
		_, err = out.WriteString(value)
		err = errors.Join(err, out.Close())
	}
	if err != nil {
		return fmt.Errorf("set %s to %q: %w", file, value, err)
	}
	return nil
}
