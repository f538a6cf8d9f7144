package faults

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

const (
	leaseDir = "/var/lib/cni/networks/testbed"
	// leakPatience covers two of the server's periodic clean-ups.
	leakPatience = 70 * time.Second
)

// scratchLease matches the random IDs of leases that dockerd takes for a moment: in a request, or to make
// containerd collect garbage for BuildKit. They are no pod's, and a snapshot that one held would count.
var scratchLease = regexp.MustCompile(`^\d+-[\w-]{4}$`)

// auditFromHere returns a check that the node comes back to holding no more than it does now.
// Items that begin with one of excused are logged, and do not count.
func (n node) auditFromHere(excused ...string) func() {
	before := n.inventory()
	return func() {
		n.t.Helper()
		n.WaitReady()
		deadline := time.Now().Add(leakPatience)
		for pause := 50 * time.Millisecond; ; pause = min(2*pause, 2*time.Second) {
			leaks := slices.DeleteFunc(n.inventory(), func(item string) bool { return slices.Contains(before, item) })
			if !slices.ContainsFunc(leaks, func(item string) bool { return !hasAnyPrefix(item, excused) }) {
				if len(leaks) > 0 {
					n.t.Logf("left behind by the daemon itself:\n%s", strings.Join(leaks, "\n"))
				}
				return
			}
			if time.Now().After(deadline) {
				n.t.Errorf("left behind:\n%s", strings.Join(leaks, "\n"))
				return
			}
			time.Sleep(pause)
		}
	}
}

func hasAnyPrefix(text string, prefixes []string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(text, prefix) })
}

// inventory names everything on the node that a pod can leave behind.
func (n node) inventory() []string {
	var items []string
	for kind, names := range map[string][]string{
		"listed":           n.listedIDs(),
		"daemon":           n.daemonObjects(),
		"mount":            n.podMounts(),
		"cgroup":           cgroupNames(),
		"address":          leases(),
		"link":             n.podLinks(),
		"host-port rule":   n.hostPortRules(),
		"file":             podFiles(n.Server.Root),
		"process":          n.otherProcesses(),
		"server holds":     heldByProcess(n.Server.Pid()),
		"layer or spool":   glob("/var/lib/docker/containers/*", "/var/lib/docker/image/*/layerdb/mounts/*"),
		"cached CNI state": glob("/var/lib/cni/cache/results/*"),
	} {
		for _, name := range names {
			items = append(items, kind+": "+name)
		}
	}
	slices.Sort(items)
	return items
}

func (n node) listedIDs() []string {
	var ids []string
	pods, containers := n.lists()
	for _, pod := range pods {
		ids = append(ids, "pod "+pod.GetId())
	}
	for _, container := range containers {
		ids = append(ids, "container "+container.GetId())
	}
	return ids
}

func (n node) daemonObjects() []string {
	var objects []string
	add := func(kind, ids string) {
		for id := range strings.FieldsSeq(ids) {
			// Docker keeps a lease for each image.
			if !strings.HasPrefix(id, "moby-image-") {
				objects = append(objects, kind+" "+id)
			}
		}
	}
	if testbed.IsDocker() {
		add("Docker container", n.Docker("ps", "--all", "--quiet", "--no-trunc"))
		add("volume", n.Docker("volume", "ls", "--quiet"))
	}
	add("container", n.Ctr("containers", "ls", "--quiet"))
	for id := range strings.FieldsSeq(n.Ctr("leases", "ls", "--quiet")) {
		if !testbed.IsDocker() || !scratchLease.MatchString(id) {
			add("lease", id)
		}
	}
	for line := range strings.Lines(n.Ctr("snapshots", "ls")) {
		// An image's layers are committed, and so is the layer that Docker puts under a container's.
		if fields := strings.Fields(line); fields[0] != "KEY" && (fields[len(fields)-1] != "Committed" || strings.HasSuffix(fields[0], "-init")) {
			add("snapshot", fields[0])
		}
	}
	return objects
}

func (n node) mountPoints() []string {
	mounts, err := mountinfo.GetMounts(nil)
	require.NoError(n.t, err)
	points := make([]string, len(mounts))
	for i, mount := range mounts {
		points[i] = mount.Mountpoint
	}
	return points
}

// podMounts leaves out the mounts that are made once, for the node.
func (n node) podMounts() []string {
	return slices.DeleteFunc(n.mountPoints(), func(point string) bool {
		return slices.Contains([]string{"/run/netns", "/run/docker/netns/default", "/var/lib/docker", bootID}, point)
	})
}

// cgroupNames gives each cgroup once, however many hierarchies have it.
func cgroupNames() []string {
	var names []string
	for _, dir := range containerCgroups() {
		_, name, _ := strings.Cut(dir, "/kubepods/")
		names = append(names, name)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// containerCgroups are the children of the pods' cgroups, which are kubelet's.
func containerCgroups() []string {
	return slices.DeleteFunc(glob("/sys/fs/cgroup/kubepods/pod*/*", "/sys/fs/cgroup/*/kubepods/pod*/*"), func(path string) bool {
		info, err := os.Stat(path)
		return err != nil || !info.IsDir()
	})
}

func leases() []string { return glob(leaseDir + "/10.*") }

func (n node) podLinks() []string {
	links, err := net.Interfaces()
	require.NoError(n.t, err)
	var names []string
	for _, link := range links {
		if strings.HasPrefix(link.Name, "veth") {
			names = append(names, link.Name)
		}
	}
	return names
}

func (n node) hostPortRules() []string {
	return slices.DeleteFunc(strings.Split(n.MustRun("iptables", "-t", "nat", "-S"), "\n"), func(rule string) bool {
		return !strings.Contains(rule, "CNI-DN-")
	})
}

func podFiles(root string) []string {
	return glob(root+"/pods/*", root+"/containers/*", "/run/criserver/pods-*/*", "/run/criserver/containerd-*/*/*",
		"/run/netns/*", "/run/containerd/io.containerd.runtime.v2.task/*/*", "/run/containerd/runc/*/*", "/run/containerd/s/*")
}

func glob(patterns ...string) []string {
	var paths []string
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(pattern) // The patterns are well formed.
		paths = append(paths, matches...)
	}
	return paths
}

type process struct {
	pid, parent int
	command     string
}

func (p process) isShim() bool {
	program, _, _ := strings.Cut(p.command, " ")
	return strings.HasPrefix(filepath.Base(program), "containerd-shim")
}

// processes lists the node's live processes.
func processes() []process {
	var all []process
	for _, dir := range glob("/proc/[0-9]*") {
		pid, _ := strconv.Atoi(filepath.Base(dir))
		if p, alive := readProcess(pid); alive {
			all = append(all, p)
		}
	}
	return all
}

func readProcess(pid int) (p process, alive bool) {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil || len(stat) == 0 {
		return p, false
	}
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	parent, _ := strconv.Atoi(fields[1])
	return process{pid, parent, strings.ReplaceAll(string(command), "\x00", " ")}, fields[0] != "Z"
}

func (n node) otherProcesses() []string {
	var others []string
	expected := []int{1, os.Getpid(), n.Server.Pid(), n.Daemon.Pid(), n.Containerd.Pid()}
	for _, p := range processes() {
		if p.isShim() {
			others = append(others, fmt.Sprint("shim ", p.pid, " ", p.command))
		} else if !slices.Contains(expected, p.pid) {
			others = append(others, fmt.Sprint(p.pid, " ", p.command))
		}
	}
	return others
}

// shimsAndDescendants puts parents before their children.
func shimsAndDescendants(all []process) []int {
	var pids []int
	for _, p := range all {
		if p.isShim() {
			pids = append(pids, p.pid)
		}
	}
	for i := 0; i < len(pids); i++ {
		for _, p := range all {
			if p.parent == pids[i] {
				pids = append(pids, p.pid)
			}
		}
	}
	return pids
}

// heldByProcess finds what lives on only because a process has it open: namespaces and deleted files.
func heldByProcess(pid int) []string {
	var held []string
	for _, fd := range glob(fmt.Sprintf("/proc/%d/fd/*", pid)) {
		target, _ := os.Readlink(fd)
		kind, _, _ := strings.Cut(target, ":")
		if strings.HasSuffix(target, " (deleted)") || slices.Contains([]string{"/", "net", "ipc", "uts", "user", "mnt", "pid"}, kind) {
			held = append(held, target)
		}
	}
	own, _ := os.Readlink("/proc/self/ns/net")
	for _, link := range glob(fmt.Sprintf("/proc/%d/task/*/ns/net", pid)) {
		if target, err := os.Readlink(link); err == nil && target != own {
			held = append(held, "a thread in "+target)
		}
	}
	return held
}
