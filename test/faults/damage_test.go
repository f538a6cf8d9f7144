package faults

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

func (n node) read(path string) []byte {
	n.t.Helper()
	content, err := os.ReadFile(path)
	require.NoError(n.t, err)
	return content
}

func (n node) write(path string, content []byte) {
	n.t.Helper()
	require.NoError(n.t, os.WriteFile(path, content, 0o600))
}

// recordOf finds the file that describes a pod or a container. shelf is "pods" or "containers".
func (n node) recordOf(shelf, id string) string {
	n.t.Helper()
	for _, path := range inventory.Glob(filepath.Join(n.Server.Root, shelf, "*", "record")) {
		if bytes.Contains(n.read(path), []byte(id)) {
			return path
		}
	}
	require.FailNow(n.t, "no record holds "+id)
	return ""
}

// damages each spoil a record. other is a healthy record of the same kind.
var damages = map[string]func(n node, record, other string){
	"torn":           func(n node, record, _ string) { n.write(record, n.read(record)[:len(n.read(record))/2]) },
	"empty":          func(n node, record, _ string) { n.write(record, nil) },
	"duplicated":     func(n node, record, other string) { n.write(record, n.read(other)) },
	"missing":        func(n node, record, _ string) { require.NoError(n.t, os.Remove(record)) },
	"directory gone": func(n node, record, _ string) { require.NoError(n.t, os.RemoveAll(filepath.Dir(record))) },
}

func TestDamagedPodRecords(t *testing.T) {
	n := use(t)
	healthy := n.RunPod().Start()
	pid, port := n.pidOf(healthy), int32(8080)
	victims, records := map[string]*testbed.Container{}, map[string]string{}
	for name := range damages {
		port++
		victims[name] = n.RunPod(hostPort(port)).Start()
		records[name] = n.recordOf("pods", victims[name].Pod.ID)
	}
	other := n.recordOf("pods", healthy.Pod.ID)
	n.Server.Kill()
	for name, damage := range damages {
		damage(n, records[name], other)
	}
	n.Server.Start()

	n.requireUntouched(healthy, pid)
	n.requireListed(1+len(damages), 1+len(damages))
	for name, c := range victims {
		assert.Equal(t, notReady, c.Pod.Status().GetState(), name)
		assert.Equal(t, c.Pod.Config.GetMetadata().GetUid(), c.Pod.Status().GetMetadata().GetUid(), name)
		assert.Equal(t, running, c.Status().GetState(), "%s: ending it is kubelet's decision", name)
		c.Pod.Stop()
		c.Pod.Remove()
	}
	n.requireListed(1, 1)
	assert.Len(t, inventory.Leases(), 1)
}

func TestDamagedContainerRecords(t *testing.T) {
	n := use(t)
	pod := n.RunPod()
	healthy := pod.Start()
	pid := n.pidOf(healthy)
	victims, records := map[string]*testbed.Container{}, map[string]string{}
	for name := range damages {
		victims[name] = pod.Start()
		records[name] = n.recordOf("containers", victims[name].ID)
	}
	finished, unstarted := pod.Start(testbed.Command("true")), pod.Create()
	finished.WaitExit()
	other, idle := n.recordOf("containers", healthy.ID), []string{n.recordOf("containers", finished.ID), n.recordOf("containers", unstarted.ID)}
	n.Server.Kill()
	for name, damage := range damages {
		damage(n, records[name], other)
	}
	for _, record := range idle {
		damages["torn"](n, record, other)
	}
	n.Server.Start()

	n.requireUntouched(healthy, pid)
	for name, c := range victims {
		n.waitUntil(name+" to show as running", func() bool { return c.Status().GetState() == running })
		assert.Equal(t, c.Config.GetMetadata().GetName(), c.Status().GetMetadata().GetName(), name)
		victim := n.pidOf(c)
		c.Stop(0)
		c.Remove()
		assert.False(t, alive(victim), name)
	}
	finished.Remove()
	unstarted.Remove()
	n.requireListed(1, 1)
}

func TestAllStateLost(t *testing.T) {
	for name, spoil := range map[string]func(node){
		"removed": func(n node) { require.NoError(n.t, os.RemoveAll(n.Server.Root)) },
		"every file emptied, with strays beside them": func(n node) {
			for path := range n.stateFiles() {
				n.write(path, nil)
			}
			n.write(filepath.Join(n.Server.Root, "pods", "stray"), []byte("text"))
			n.write(filepath.Join(n.Server.Root, "containers", strings.Repeat("c", 64)), []byte("text"))
			n.t.Cleanup(func() {
				assert.NoError(n.t, os.Remove(filepath.Join(n.Server.Root, "pods", "stray")))
				assert.NoError(n.t, os.Remove(filepath.Join(n.Server.Root, "containers", strings.Repeat("c", 64))))
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := use(t)
			n.RunPod(sharedPID, hostPort(8080)).Start()
			n.RunPod()
			n.Server.Kill()
			spoil(n)
			n.Server.Start()

			n.requireListed(2, 1)
			pods, _ := n.lists()
			for _, pod := range pods {
				assert.Equal(t, notReady, pod.GetState())
				require.NoError(t, n.stopPod(n.ctx(), pod.GetId()))
				require.NoError(t, n.removePod(n.ctx(), pod.GetId()))
			}
			n.requireWorks()
		})
	}
}

// stateFiles returns the content of each regular file in the server's root.
func (n node) stateFiles() map[string]string {
	files := map[string]string{}
	require.NoError(n.t, filepath.WalkDir(n.Server.Root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			files[path] = string(n.read(path))
		}
		return err
	}))
	return files
}

func TestNewerFormatIsRefusedAndLeftAlone(t *testing.T) {
	n := use(t)
	c := n.RunPod().Start()
	pid := n.pidOf(c)
	records := []string{filepath.Join(n.Server.Root, "node"), n.recordOf("pods", c.Pod.ID), n.recordOf("containers", c.ID)}
	n.Server.Stop()
	for _, record := range records {
		original := n.read(record)
		require.True(t, bytes.HasPrefix(original, []byte("criserver 1 ")))
		n.write(record, []byte("criserver 2 and a layout of its own"))
		state := n.stateFiles()

		result := n.RunServer("--root-directory=" + n.Server.Root)
		assert.NotZero(t, result.ExitCode)
		assert.Contains(t, result.Stderr, record)
		assert.Contains(t, result.Stderr, "newer")
		assert.Equal(t, state, n.stateFiles())
		n.write(record, original)
	}
	n.Server.Start()
	n.requireUntouched(c, pid)
}
