// Package inventory lists what pods hold on a testbed node, so that a test can find leaks.
package inventory

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

const (
	// LeaseDir holds a file for each address of the node's usual network that is given out.
	LeaseDir = "/var/lib/cni/networks/testbed"
	// BootID is the file over which a test mounts another, to feign a reboot.
	BootID = "/proc/sys/kernel/random/boot_id"
	// leakPatience covers two of the server's periodic clean-ups.
	leakPatience = 70 * time.Second
)

// scratchLease matches the random IDs of leases that dockerd takes for a moment: in a request, or to make
// containerd collect garbage for BuildKit. They are no pod's, and a snapshot that one held would count.
var scratchLease = regexp.MustCompile(`^\d+-[\w-]{4}$`)

var objectID = regexp.MustCompile(`[0-9a-f]{64}`)

// Audit returns a check that the node comes back to holding no more than it does now.
// Items that begin with one of excused are logged, and do not count.
func Audit(t testing.TB, n *testbed.Node, excused ...string) func() {
	before := take(t, n)
	return func() {
		t.Helper()
		n.WaitReady()
		deadline := time.Now().Add(leakPatience)
		for pause := 50 * time.Millisecond; ; pause = min(2*pause, 2*time.Second) {
			leaks := slices.DeleteFunc(take(t, n), func(item string) bool { return slices.Contains(before, item) })
			if !slices.ContainsFunc(leaks, func(item string) bool { return !hasAnyPrefix(item, excused) }) {
				if len(leaks) > 0 {
					t.Logf("left behind by the daemon itself:\n%s", strings.Join(leaks, "\n"))
				}
				return
			}
			if time.Now().After(deadline) {
				left := strings.Join(leaks, "\n")
				t.Errorf("left behind:\n%s\nwhat the logs say of that:\n%s", left, loggedAbout(n, objectID.FindAllString(left, -1)))
				return
			}
			time.Sleep(pause)
		}
	}
}

// loggedAbout finds the history of a leak, which is usually older than the ends of the logs that a failed test prints.
func loggedAbout(n *testbed.Node, ids []string) string {
	var found strings.Builder
	for line := range strings.Lines(n.Server.Log() + n.Containerd.Log()) {
		if slices.ContainsFunc(ids, func(id string) bool { return strings.Contains(line, id) }) {
			found.WriteString(line)
		}
	}
	return found.String()
}

func hasAnyPrefix(text string, prefixes []string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(text, prefix) })
}

// take names everything on the node that a pod can leave behind.
func take(t testing.TB, n *testbed.Node) []string {
	var items []string
	for kind, names := range map[string][]string{
		"listed":           listedIDs(t, n),
		"daemon":           DaemonObjects(n),
		"mount":            podMounts(t),
		"cgroup":           cgroupNames(),
		"address":          Leases(),
		"link":             podLinks(t),
		"host-port rule":   HostPortRules(n),
		"file":             PodFiles(n.Server.Root),
		"process":          otherProcesses(n),
		"server holds":     heldByProcess(n.Server.Pid()),
		"layer or spool":   Glob("/var/lib/docker/containers/*", "/var/lib/docker/image/*/layerdb/mounts/*"),
		"cached CNI state": Glob("/var/lib/cni/cache/results/*"),
	} {
		for _, name := range names {
			items = append(items, kind+": "+name)
		}
	}
	slices.Sort(items)
	return items
}

func listedIDs(t testing.TB, n *testbed.Node) []string {
	var ids []string
	ctx, cancel := context.WithTimeout(context.Background(), testbed.Patience)
	defer cancel()
	pods, err := n.Runtime.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{})
	require.NoError(t, err)
	containers, err := n.Runtime.ListContainers(ctx, &runtimeapi.ListContainersRequest{})
	require.NoError(t, err)
	for _, pod := range pods.GetItems() {
		ids = append(ids, "pod "+pod.GetId())
	}
	for _, container := range containers.GetContainers() {
		ids = append(ids, "container "+container.GetId())
	}
	return ids
}

// DaemonObjects names the containers, volumes, leases and snapshots in the daemon, each after its kind.
func DaemonObjects(n *testbed.Node) []string {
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

// MountPoints lists the node's mounts, in the order in which they were made.
func MountPoints(t testing.TB) []string {
	mounts, err := mountinfo.GetMounts(nil)
	require.NoError(t, err)
	points := make([]string, len(mounts))
	for i, mount := range mounts {
		points[i] = mount.Mountpoint
	}
	return points
}

// podMounts leaves out the mounts that are made once, for the node.
func podMounts(t testing.TB) []string {
	return slices.DeleteFunc(MountPoints(t), func(point string) bool {
		return slices.Contains([]string{"/run/netns", "/run/docker/netns/default", "/var/lib/docker", BootID}, point)
	})
}

// cgroupNames gives each cgroup once, however many hierarchies have it.
func cgroupNames() []string {
	var names []string
	for _, dir := range ContainerCgroups() {
		_, name, _ := strings.Cut(dir, "/kubepods/")
		names = append(names, name)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// ContainerCgroups are the children of the pods' cgroups, which are kubelet's.
func ContainerCgroups() []string {
	return slices.DeleteFunc(Glob("/sys/fs/cgroup/kubepods/pod*/*", "/sys/fs/cgroup/*/kubepods/pod*/*"), func(path string) bool {
		info, err := os.Stat(path)
		return err != nil || !info.IsDir()
	})
}

// Leases lists the files of the addresses that are given out.
func Leases() []string { return Glob(LeaseDir + "/10.*") }

func podLinks(t testing.TB) []string {
	links, err := net.Interfaces()
	require.NoError(t, err)
	var names []string
	for _, link := range links {
		if strings.HasPrefix(link.Name, "veth") {
			names = append(names, link.Name)
		}
	}
	return names
}

// HostPortRules lists the firewall rules of host ports.
func HostPortRules(n *testbed.Node) []string {
	return slices.DeleteFunc(strings.Split(n.MustRun("iptables", "-t", "nat", "-S"), "\n"), func(rule string) bool {
		return !strings.Contains(rule, "CNI-DN-")
	})
}

// PodFiles lists what pods have on disk, for a server with this root directory.
func PodFiles(root string) []string {
	return Glob(root+"/pods/*", root+"/containers/*", "/run/criserver/pods-*/*", "/run/criserver/containerd-*/*/*",
		"/run/netns/*", "/run/containerd/io.containerd.runtime.v2.task/*/*", "/run/containerd/runc/*/*", "/run/containerd/s/*")
}

// Glob returns the paths that match any of the patterns.
func Glob(patterns ...string) []string {
	var paths []string
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(pattern) // The patterns are well formed.
		paths = append(paths, matches...)
	}
	return paths
}
