package faults

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

// dockerd makes a container's layer before it saves the container, and tells the ID last. The layer
// that stays looks just like a stranger's, so the server must leave both alone.
func TestCreateThatTheDaemonForgot(t *testing.T) {
	n := use(t, graphDriverDebris()...)
	steps := n.intercept()
	pod := n.RunPod()
	pod.Start()
	known, cut := inventory.Glob(dockerStateOf("*")), pod.ContainerConfig()
	var forgotten []string
	var bystander *testbed.Container
	var stranger, secondDaemons string
	strangersLease := strings.Repeat("5", 64)
	create := func() error { return errorOf(n.createContainer(n.ctx(), pod, cut)) }
	steps.killDaemonAfter(after(createStep(), cut.GetMetadata().GetName()), create, func() {
		forgotten = slices.DeleteFunc(inventory.Glob(dockerStateOf("*")), func(path string) bool { return slices.Contains(known, path) })
		bystander = pod.Create(testbed.Command("ls", "/image/bin/sh"), n.busyboxAt("/image"))
		n.Ctr("leases", "create", "--id", strangersLease)
		if testbed.IsDocker() {
			stranger, secondDaemons = n.createStranger(), n.createStranger()
		}
	})
	if testbed.IsDocker() { // On containerd we choose the ID.
		require.Len(t, forgotten, 1)
		require.NoError(t, os.Remove(forgotten[0]))
		// Of an unused container of another dockerd on the same containerd, this one sees only an empty layer.
		require.NoError(t, os.Rename(dockerStateOf(secondDaemons), dockerStateOf(secondDaemons)+".aside"))
	}
	n.Daemon.Start()
	n.WaitReady()
	bystander.Start()
	assert.Zero(t, bystander.WaitExit().GetExitCode())
	pod.Remove()
	n.Server.Stop()
	n.Server.Start()
	n.WaitReady()
	n.RunPod().Remove()

	assert.Contains(t, inventory.DaemonObjects(n.Node), "lease "+strangersLease)
	n.Ctr("leases", "delete", strangersLease)
	if testbed.IsDocker() {
		require.NoError(t, os.Rename(dockerStateOf(secondDaemons)+".aside", dockerStateOf(secondDaemons)))
		n.Daemon.Restart()
		n.WaitReady()
		n.Docker("start", "--attach", stranger)
		n.Docker("start", "--attach", secondDaemons)
		n.excuseForgottenCreates(1, func(id string) bool { return dockerStateOf(id) == forgotten[0] })
	}
}

func TestTheJournalOfEarlierReleasesIsRemoved(t *testing.T) {
	n := use(t)
	journal := n.Server.Root + "/docker-creates"
	n.Server.Stop()
	require.NoError(t, os.MkdirAll(journal, 0o700))
	require.NoError(t, os.WriteFile(journal+"/1767225600000000000", nil, 0o600))
	n.Server.Start()
	assert.NoDirExists(t, journal)
}

var (
	layerLease = regexp.MustCompile(`^[0-9a-f]{64}$`)
	upperDir   = regexp.MustCompile(`upperdir=([^,\s]+)`)
)

// excuseForgottenCreates is for a test that has killed dockerd during at most so many creates. It prints
// the layer of each, and frees it as docs/docker.md tells an operator to, so that the audit counts all
// else. Such a layer holds no file, Docker has no container for it, and untold is true of its ID.
func (n node) excuseForgottenCreates(most int, untold func(id string) bool) {
	n.t.Helper()
	if !testbed.IsDocker() {
		return
	}
	containers := n.Docker("ps", "--all", "--quiet", "--no-trunc")
	ids := slices.DeleteFunc(strings.Fields(n.Ctr("leases", "ls", "--quiet")), func(id string) bool {
		return !layerLease.MatchString(id) || strings.Contains(containers, id) || !untold(id)
	})
	assert.LessOrEqual(n.t, len(ids), most, "layers of no container")
	for _, id := range ids {
		n.t.Logf("left behind by a create that dockerd died in: the layer %s", id)
		objects := inventory.DaemonObjects(n.Node)
		if slices.Contains(objects, "snapshot "+id) {
			n.requireNoFileIn(n.upperDirOf(id))
		}
		mounts := inventory.Glob("/var/lib/docker/rootfs/*/" + id)
		if slices.Contains(objects, "snapshot "+id+"-init-key") {
			mounts = strings.Fields(n.Run("findmnt", "--noheadings", "--output=TARGET", "--options=upperdir="+n.upperDirOf(id+"-init-key")).Stdout)
		}
		for _, point := range mounts {
			_ = unix.Unmount(point, unix.MNT_DETACH) // The audit finds one that stays.
		}
		n.Ctr("leases", "delete", "--sync", id)
		require.NoError(n.t, os.RemoveAll(filepath.Dir(dockerStateOf(id))))
	}
}

func (n node) upperDirOf(snapshot string) string {
	n.t.Helper()
	found := upperDir.FindStringSubmatch(n.Ctr("snapshots", "mounts", "/unused", snapshot))
	require.NotNil(n.t, found, snapshot)
	return found[1]
}

func (n node) requireNoFileIn(dir string) {
	n.t.Helper()
	require.Empty(n.t, n.MustRun("find", dir, "!", "-type", "d"))
}

// busyboxAt mounts the image as a volume, or a directory like it where Docker has no image volumes.
func (n node) busyboxAt(path string) testbed.ContainerOption {
	if testbed.IsDocker() && !testbed.IsLatest() {
		return testbed.Mount("/bin", path+"/bin")
	}
	volume := &runtimeapi.Mount{Image: &runtimeapi.ImageSpec{Image: n.Pull(testbed.BusyboxImage)}, ContainerPath: path, Readonly: true}
	return func(config *runtimeapi.ContainerConfig) { config.Mounts = append(config.Mounts, volume) }
}

func (n node) createStranger() string {
	id := strings.TrimSpace(n.Docker("create", "--network=none", testbed.BusyboxImage, "true"))
	n.t.Cleanup(func() { n.Docker("rm", "--force", id) })
	return id
}
