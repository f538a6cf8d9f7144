package host

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// memoryTree is a plain directory that imitates a pod's memory cgroup.
type memoryTree struct {
	t       *testing.T
	pod     string
	unified bool
}

func newMemoryTree(t *testing.T, unified bool) memoryTree {
	attributes := map[string][]byte{}
	get, set := claims.get, claims.set
	t.Cleanup(func() { claims.get, claims.set = get, set })
	claims.get = func(dir, name string, value []byte) (int, error) { return copy(value, attributes[dir+name]), nil }
	claims.set = func(dir, name string, value []byte, _ int) error {
		attributes[dir+name] = value
		return nil
	}
	return memoryTree{t, t.TempDir(), unified}
}

// count sets the counter of a child, or of the pod itself if that is ".".
func (m memoryTree) count(child string, kills int) {
	file := map[bool]string{true: "memory.events", false: "memory.oom_control"}[m.unified]
	require.NoError(m.t, os.MkdirAll(filepath.Join(m.pod, child), 0o700))
	require.NoError(m.t, os.WriteFile(filepath.Join(m.pod, child, file), fmt.Appendf(nil, "oom 99\noom_kill %d\noom_group_kill 99\n", kills), 0o600))
}

func (m memoryTree) remove(child string) {
	require.NoError(m.t, os.RemoveAll(filepath.Join(m.pod, child)))
}

// start watches a child from its start.
func (m memoryTree) start(child string) *OOMWatch {
	before := killsInRemovedChildren(m.pod)
	m.count(child, 0)
	return watchOOM(filepath.Join(m.pod, child), m.unified, &before)
}

func TestACounterThatWasReadOutlivesItsCgroup(t *testing.T) {
	for _, unified := range []bool{false, true} {
		m := newMemoryTree(t, unified)
		present, removed, healthy := m.start("present"), m.start("removed"), m.start("healthy")
		m.count("present", 1)
		m.count("removed", 1)
		removed.Refresh()
		m.remove("removed")
		assert.True(t, present.End(false))
		assert.True(t, removed.End(false))
		assert.False(t, healthy.End(true))
	}
}

func TestEachKillInARemovedCgroupIsBlamedOnce(t *testing.T) {
	m := newMemoryTree(t, true)
	exit := func(child string, w *OOMWatch, unexplainedKill bool) bool {
		m.remove(child)
		return w.End(unexplainedKill)
	}
	m.count(".", 2)
	assert.False(t, exit("a", m.start("a"), true), "kills from before the start")

	b, sibling := m.start("b"), m.start("sibling")
	m.count(".", 5)
	m.count("sibling", 3)
	assert.False(t, exit("b", b, true), "kills in a running sibling")

	c, victim, d, unstarted := m.start("c"), m.start("victim"), m.start("d"), m.start("unstarted")
	assert.True(t, sibling.End(false))
	m.remove("sibling")
	assert.False(t, exit("c", c, true), "kills that an ended sibling has claimed")

	m.count(".", 6)
	m.remove("unstarted")
	unstarted.Close()
	assert.True(t, exit("victim", victim, true))
	assert.False(t, exit("d", d, true), "a plain SIGKILL after a sibling's OOM")

	survivor, e := m.start("survivor"), m.start("e")
	m.count(".", 7)
	assert.False(t, exit("survivor", survivor, false), "a container that outlived its child's OOM")
	assert.False(t, exit("e", e, true), "a plain SIGKILL after that")
}

func TestWithoutACountFromTheStartEarlierKillsAreNotBlamed(t *testing.T) {
	m := newMemoryTree(t, true)
	m.count(".", 2)
	m.count("app", 0)
	w := watchOOM(filepath.Join(m.pod, "app"), true, nil)
	m.remove("app")
	assert.False(t, w.End(true))
}

func TestTheAlarmCountsOnlyForAnUnexplainedKill(t *testing.T) {
	for name, test := range map[string]struct {
		signals               uint64
		unexplainedKill, want bool
	}{
		"an OOM and the removal":      {2, true, true},
		"the removal alone":           {1, true, false},
		"an OOM that it has got over": {2, false, false},
	} {
		m := newMemoryTree(t, false)
		w := m.start("app")
		m.remove("app")
		_, err := w.alarm.events.Write(binary.NativeEndian.AppendUint64(nil, test.signals))
		require.NoError(t, err)
		assert.Equal(t, test.want, w.End(test.unexplainedKill), name)
	}
}
